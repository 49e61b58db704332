"""Formats runs' statuses as a table, in plain text or in Markdown."""

from collections.abc import Callable, Iterable, Sequence

from trainer.runs.ranking import FEWEST_IN_A_HALF, FLATTERED, LOSS, REWARD
from trainer.runs.record import WHEN
from trainer.runs.verdict import BETTER
from tunestack.runs.same_rows import OTHER_ROWS, groups
from tunestack.runs.status import RunStatus
from tunestack.runs.sweeps import Sweep, swept_text

HEADINGS = "RUN", "STATE", "STEP", "LOSS", "LEFT", "COST", "RESTARTS"
UNKNOWN, MARK = "-", "†"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def cells(status: RunStatus) -> tuple[str, ...]:
    return (
        status.run,
        status.state,
        UNKNOWN if status.step is None else f"{status.step}/{status.steps or '?'}",
        UNKNOWN if status.loss is None else f"{status.loss:.4f}",
        UNKNOWN if status.seconds_left is None else duration(status.seconds_left),
        UNKNOWN if status.usd is None else f"${status.usd:,.2f}",
        UNKNOWN if status.restarts is None else str(status.restarts),
        swept_text(status),
    )


def shown_figures(statuses: Sequence[RunStatus]) -> list[str]:
    """Returns the names of the held-out loss and reward, of each run's first score, and of what ranks it."""
    names = [name for name in (LOSS, REWARD) if any(name in now.held_out for now in statuses)]
    for now in statuses:
        scores = [name for name in now.held_out if name not in (LOSS, REWARD)]
        names += [name for name in scores if name in (scores[0], now.ranked_by)]
    return list(dict.fromkeys(names))


def title_of(figure: str, quote: Callable[[str], str] = str) -> str:
    return f"Held-out {figure}" if figure in (LOSS, REWARD) else quote(figure)


def figure_text(status: RunStatus, name: str, arrow: str = "->") -> str:
    """Returns a held-out figure before and after training, or only its latest value."""
    before, after = (status.held_out.get(name, {}).get(when) for when in WHEN)
    last = UNKNOWN if after is None else f"{after:.4f}{MARK if status.flattered else ''}"
    return last if before is None else f"{before:.4f} {arrow} {last}"


def footnote(statuses: Sequence[RunStatus]) -> list[str]:
    """Returns the line that explains a flattered figure's mark, if there is such a figure."""
    fix = f"With over {2 * FEWEST_IN_A_HALF} held-out rows, half can choose and the others are reported"
    return [f"{MARK} Flattered: {FLATTERED}. {fix}."] if any(now.flattered for now in statuses) else []


def outcome_text(status: RunStatus) -> str:
    return status.verdict.outcome if status.verdict else UNKNOWN


def verdict_lines(status: RunStatus) -> list[str]:
    """Returns what is said under the row of a finished run that isn't shown to be better than its start."""
    return status.verdict.lines if status.verdict and status.verdict.outcome != BETTER else []


def by_rows(statuses: Sequence[RunStatus]) -> list[list[RunStatus]]:
    """Returns the runs of each table: those whose figures come from the same rows."""
    return [[statuses[run] for run in group] for group in groups([now.measured_on for now in statuses])]


def table(statuses: Sequence[RunStatus], sweeps: Sequence[Sweep] = ()) -> str:
    """Returns a row for each run, with its notes under it, less any characters that steer a terminal."""
    lines: list[str] = []
    for group in by_rows(statuses):
        if lines:
            lines += ["", f"{OTHER_ROWS}:"]
        lines += _rows(group)
    for remark in filter(None, [footnote(statuses), *(sweep.verdict() for sweep in sweeps)]):
        lines += ["", *remark]
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _rows(statuses: Sequence[RunStatus]) -> list[str]:
    figures, any_rank = shown_figures(statuses), any(now.rank for now in statuses)
    any_verdict = any(now.verdict for now in statuses)

    def widened(row: Sequence[str], held_out: Iterable[str], verdict: str, rank: str) -> tuple[str, ...]:
        results = (*held_out, verdict) if any_verdict else held_out
        return (*row[:4], *results, *row[4:-1], *([rank] if any_rank else []), row[-1])

    headings = (*HEADINGS, "SWEEP" if any(now.swept for now in statuses) else "")
    rows = [widened(headings, (title_of(name).upper() for name in figures), "VERDICT", "RANK")]
    for now in statuses:
        held_out = (figure_text(now, name) for name in figures)
        rows.append(widened(cells(now), held_out, outcome_text(now), str(now.rank or UNKNOWN)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    notes = ([*verdict_lines(now), *now.note.splitlines()] for now in statuses)
    for row, note in zip(rows, [[], *notes], strict=True):
        lines.append("  ".join(map(str.ljust, row, widths)).rstrip())
        lines += [f"    {line}" for line in note if line]
    return lines


def markdown(statuses: Sequence[RunStatus], sweeps: Sequence[Sweep], code: Callable[[str], str]) -> str:
    """Returns the results for a pull request. `code` puts a user's text in a code span."""
    tables = f"\n\n{OTHER_ROWS}:\n\n".join(_markdown_table(group, code) for group in by_rows(statuses))
    rankings = [" ".join(sweep.verdict(code)) for sweep in sweeps]
    notes = []
    for now in statuses:
        for note in filter(None, ["; ".join(verdict_lines(now)), _own_words(now)]):
            notes.append(f"- {code(now.run)}: {code(note)}")
    return "\n\n".join(filter(None, [tables, *footnote(statuses), *rankings, "\n".join(notes)]))


def _own_words(status: RunStatus) -> str:
    """An unfinished run's further lines are the cluster's."""
    lines = status.note.splitlines()
    return "; ".join(lines if status.verdict else lines[:1])


def _markdown_table(statuses: Sequence[RunStatus], code: Callable[[str], str]) -> str:
    plain = [cells(now) for now in statuses]
    columns = [("Run", [code(now.run) for now in statuses])]
    if any(now.rank for now in statuses):
        columns.append(("Rank", [str(now.rank or UNKNOWN) for now in statuses]))
    for key in dict.fromkeys(key for now in statuses for key in now.swept):
        values = [code(now.swept[key]) if key in now.swept else UNKNOWN for now in statuses]
        columns.append((code(key), values))
    columns += [("State", [row[1] for row in plain]), ("Steps", [row[2] for row in plain])]
    for name in shown_figures(statuses):
        columns.append((title_of(name, code), [figure_text(now, name, "→") for now in statuses]))
    if any(now.verdict for now in statuses):
        columns.append(("Verdict", list(map(outcome_text, statuses))))
    if any(now.usd is not None for now in statuses):
        columns.append(("Cost", [row[5] for row in plain]))
    rows = zip(*([heading, "---", *values] for heading, values in columns), strict=True)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
