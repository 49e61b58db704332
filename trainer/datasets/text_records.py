"""Parses a `.txt` or `.md` file: a document, a sample on each line, or a table or JSON under another name."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from trainer.datasets.lines import IsHeader, Record, Say, TextFile
from trainer.datasets.rows import MAX_ROW_CHARACTERS
from trainer.datasets.table_records import HEADER_WITHIN_LINES, names_a_pair

OPENING = 2**15  # the characters that a file is judged by

_DELIMITERS = "\t|;,"  # the rarest in prose first
_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_LIST = re.compile(r'\s*(\[\s*){1,2}"([^"\\]|\\.)*"\s*(,\s*"|\]\s*(,|$))')
_STOP = "[.!?\u2026\u3002\uff01\uff1f\u061f\u0964][\"')\\]\u201d\u2019\u00bb\u300d]*"
_ENDS_A_SENTENCE = re.compile(f"{_STOP}$")
_NEXT_SENTENCE = re.compile(rf"{_STOP} +([^\W\d])|\u3002(\w)")
_LINES_OF_A_PARAGRAPH = 12
_NARROWEST_WRAP = 20


def line_records(file: TextFile) -> Iterator[Record]:
    return ((file.line, {"text": line.rstrip("\n")}) for line in file if line.strip())


def document_records(file: TextFile, say: Say) -> Iterator[Record]:
    """Yields the whole text. One that is past the limit for a row comes in parts, which end with a line."""
    first, size, lines = 1, 0, list[str]()
    for line in file:
        if size + len(line) > MAX_ROW_CHARACTERS:
            say(f"read as documents of up to {MAX_ROW_CHARACTERS:,} characters")
            yield first, {"text": "".join(lines)}
            first, size, lines = file.line, 0, []
        lines.append(line)
        size += len(line)
    if (text := "".join(lines)).strip():
        yield first, {"text": text}


def holds_json(opening: str) -> bool:
    return bool(_OBJECT.match(opening) or _LIST.match(opening)) or holds_json_lines(opening)


def holds_json_lines(opening: str) -> bool:
    lines = [line for line in opening.split("\n") if line.strip()]
    return sum(line[0] == "{" and bool(_OBJECT.match(line)) for line in lines) > max(1, len(lines) / 2)


def table_delimiter(opening: str, is_header: IsHeader) -> str | None:
    """Returns the delimiter if the text is a table, whether or not its header is known."""
    lines = opening.split("\n")
    for delimiter in _DELIMITERS:
        quoted, unquoted = csv.reader(lines, delimiter=delimiter), (line.split(delimiter) for line in lines)
        if any(_is_table(rows, delimiter, is_header) for rows in (quoted, unquoted)):
            return delimiter
    return None


def is_one_column(opening: str, is_header: IsHeader) -> bool:
    return is_header([opening.lstrip().partition("\n")[0]])


def _is_table(parsed: Iterable[list[str]], delimiter: str, is_header: IsHeader) -> bool:
    rows = [cells for cells in parsed if "".join(cells).strip()]
    wide = [cells for cells in rows if sum(bool(cell.strip()) for cell in cells) > 1]
    if not wide:
        return False
    headers = wide[:HEADER_WITHIN_LINES] if len(wide) >= len(rows) / 2 else rows[:1]
    if any(names_a_pair(cells, is_header) for cells in headers):
        return True
    ((width, count),) = Counter(map(len, wide)).most_common(1)
    first = next(cells for cells in wide if len(cells) == width)
    if count <= max(1, len(rows) / 2) or count < 0.8 * (len(rows) - rows.index(first)):
        return False
    if delimiter in "\t|" or is_header(first):
        return True
    # In a sentence, a comma comes before a space or inside a number.
    if all(left[-1:].isdigit() and re.match(r"\d{3}\b", right) for left, right in pairwise(first)):
        return False
    are_names = width > 2 and all(re.fullmatch(r" ?[^\W\d]+( [^\W\d]+)?", cell) for cell in first)
    return are_names or not any(cell.startswith(" ") for cell in first[1:])


def is_wrapped(opening: str) -> bool:
    """Returns whether sentences run on from line to line.

    Samples in lower case and without full stops seem to as well. So the lines must also make up short
    paragraphs, or nearly all make up whole sentences, or be filled to one width.
    """
    blocks = (block.split("\n") for block in re.split(r"\n\s*\n", opening.strip()))
    paragraphs = [[line.strip() for line in block] for block in blocks]
    breaks = [(lines, line, after) for lines in paragraphs for line, after in pairwise(lines)]
    run_on = [(lines, line, after) for lines, line, after in breaks if _runs_on(line, after)]
    in_prose = sum(after[0].isalpha() for _, _, after in breaks)  # and not in a list or a table
    if not run_on or len(run_on) < max(in_prose / 5, len(breaks) / 25):
        return False
    if sum(_is_paragraph(lines) and line.count(" ") > 2 for lines, line, _ in run_on) > len(run_on) / 2:
        return True
    passages = (re.split(r"(?<=\.)\n", "\n".join(lines)) for lines in paragraphs)
    sentences = (sentence.split("\n") for each in passages for sentence in each)
    whole = (lines for lines in sentences if _is_paragraph(lines))
    if sum(_runs_on(*pair) for lines in whole for pair in pairwise(lines)) >= 0.8 * len(run_on) > 2:
        return True
    width = sorted(len(line) for _, line, _ in run_on)[len(run_on) * 9 // 10]
    filled = sum(len(line) + len(after.split()[0][:15]) >= 0.85 * width for _, line, after in run_on)
    stops = sum(not "".join(start).islower() for start in _NEXT_SENTENCE.findall(opening))
    stops += sum(bool(_ENDS_A_SENTENCE.search(lines[-1])) for lines in paragraphs)
    return width >= _NARROWEST_WRAP and filled >= 0.8 * len(run_on) and stops >= len(run_on) / 15


def _runs_on(line: str, after: str) -> bool:
    return after[0].isalpha() and not after[0].isupper() and not _ENDS_A_SENTENCE.search(line)


def _is_paragraph(lines: list[str]) -> bool:
    is_whole = not lines[0][0].islower() and (lines[-1][-1] == ":" or _ENDS_A_SENTENCE.search(lines[-1]))
    return len(lines) <= _LINES_OF_A_PARAGRAPH and bool(is_whole)
