"""Formats a month's cost as a table, or as JSON."""

from typing import Any

from tunestack.runs.cost import CostItem, MonthlyCost
from tunestack.runs.table import UNKNOWN

LEFT_OUT = (
    "the cluster itself and idle nodes",
    "the time in which nodes boot and pull images",
    "storage and traffic",
    "torchtune's runs, which keep no record",
)
SHARING = (
    "Each run and replica counts whole nodes. A shared node counts once in the total only if it is the "
    "first node of each run on it, and none uses MPI."
)


def as_json(cost: MonthlyCost, environment: str) -> dict[str, Any]:
    def fields(item: CostItem) -> dict[str, Any]:
        figures = {"hours": item.hours, "unpriced_hours": item.unpriced_hours, "usd": item.usd}
        return {"name": item.name} | {key: round(value, 4) for key, value in figures.items()}

    return {
        "environment": environment,
        "month": cost.month,
        "usd": round(cost.usd, 4),
        "unpriced_hours": round(cost.unpriced_hours, 4),
        "shared_usd": round(cost.shared_usd, 4),
        "runs": list(map(fields, cost.runs)),
        "servers": list(map(fields, cost.servers)),
        "unreadable": cost.unreadable,
        "left_out": LEFT_OUT,
    }


def table(cost: MonthlyCost, environment: str) -> str:
    """Returns a row for each run and server, and what the total lacks, less what would steer a terminal."""
    if cost.runs or cost.servers:
        lines = [f"{environment} in {cost.month} (UTC), at the recorded prices", "", *_rows(cost)]
    else:
        lines = [f"{environment} has no record of a run or a server in {cost.month} (UTC)."]
    if cost.unreadable:
        lines += ["", "These records can't be read, so the total may be too low:"]
        lines += [f"    {where}" for where in cost.unreadable]
    lines += ["", f"Left out: {'; '.join(LEFT_OUT)}."]
    if cost.unpriced_hours:
        lines.append(
            "Unpriced hours are left out too: their pool had no price, or their release recorded none."
        )
    if cost.runs or cost.shared_usd:
        lines.append(SHARING)
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _rows(cost: MonthlyCost) -> list[str]:
    def money(usd: float, *, is_known: bool) -> str:
        return f"${usd:,.2f}" if is_known else UNKNOWN

    def unpriced(hours: float) -> str:
        return f"{hours:,.2f}" if hours else ""

    items = [*(("run", item) for item in cost.runs), *(("server", item) for item in cost.servers)]
    rows = [("", "HOURS", "COST", "UNPRICED HOURS" if cost.unpriced_hours else "")]
    for kind, item in items:
        usd = money(item.usd, is_known=item.hours > item.unpriced_hours)
        rows.append((f"{kind} {item.name}", f"{item.hours:,.2f}", usd, unpriced(item.unpriced_hours)))
    if round(cost.shared_usd, 2):
        rows.append(("shared nodes", "", f"-${cost.shared_usd:,.2f}", ""))
    total = money(cost.usd, is_known=any(item.hours > item.unpriced_hours for _, item in items))
    rows.append(("total", "", total, unpriced(cost.unpriced_hours)))
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, others)]).rstrip() for name, *cells in rows]
