"""Formats runs' results as Markdown for a pull request, with users' text in code spans."""

from collections.abc import Sequence

from tunestack.plan.review.markdown import code
from tunestack.runs.same_rows import OTHER_ROWS
from tunestack.runs.status import RunStatus
from tunestack.runs.sweeps import Sweep
from tunestack.runs.table import (
    UNKNOWN,
    by_rows,
    cells,
    figure_text,
    footnote,
    outcome_text,
    shown_figures,
    title_of,
    verdict_lines,
)


def markdown(statuses: Sequence[RunStatus], sweeps: Sequence[Sweep]) -> str:
    tables = f"\n\n{OTHER_ROWS}:\n\n".join(map(_table, by_rows(statuses)))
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


def _table(statuses: Sequence[RunStatus]) -> str:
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
