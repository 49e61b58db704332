"""Decodes a text file, and reads it in lines and chunks of bounded size."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from typing import IO, cast

from trainer.datasets.rows import MAX_ROW_CHARACTERS, TOO_LONG, BrokenRow, Row

Record = tuple[int, Row | BrokenRow]  # with its line
IsHeader = Callable[[list[str]], bool]  # whether these are the names of a row's columns
Say = Callable[[str], None]  # takes a note on how a file is read
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# `surrogateescape` gives up on bytes below 128, which UTF-16 and Shift JIS have in their sequences.
codecs.register_error("not_text", lambda error: ("\udc80", cast(UnicodeDecodeError, error).end))


class UnreadableFile(BrokenRow):
    """An error in a data file, after which the rest of it can't be read."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def decoded(binary: IO[bytes], encoding: str | None) -> io.TextIOWrapper:
    """A byte-order mark states the file's own encoding, so it goes before `encoding`."""
    start = binary.read(4)
    binary.seek(0)
    stated = next((name for mark, name in MARKS.items() if start.startswith(mark)), encoding)
    return io.TextIOWrapper(binary, stated or "utf-8", "not_text")


class TextFile:
    """A decoded text file that counts its lines, and reports the line of a byte that isn't text."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream = stream
        self._newlines = 0
        self.line = 0
        """Where the latest piece began."""

    def __iter__(self) -> Iterator[str]:
        while line := self.readline():
            if len(line) > MAX_ROW_CHARACTERS:
                raise UnreadableFile(self.line, TOO_LONG)
            yield line

    def readline(self) -> str:
        return self._checked(self._stream.readline(MAX_ROW_CHARACTERS + 1))

    def read(self, size: int) -> str:
        return self._checked(self._stream.read(size))

    def _checked(self, piece: str) -> str:
        self.line = self._newlines + 1
        self._newlines += piece.count("\n")
        if bad := NOT_TEXT.search(piece):
            raise UnreadableFile(self.line + piece.count("\n", 0, bad.start()), self._mistake(bad[0]))
        return piece

    def _mistake(self, character: str) -> str:
        encoding, save = self._stream.encoding, "save the file as UTF-8"
        if character == "\0":
            return (
                f"holds a NUL character; remove it, {save}, or if it is UTF-16, set data.encoding: utf-16-le"
            )
        if encoding == "utf-8":
            return f"isn't UTF-8 text; {save}, or name its encoding, as in data.encoding: cp1252"
        if encoding in MARKS.values():
            return f"isn't {encoding.removesuffix('-sig').upper()} text, as the file's start says; {save}"
        return f"isn't {encoding} text; correct data.encoding, or {save}"
