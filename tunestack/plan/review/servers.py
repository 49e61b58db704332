"""Reviews the servers that a deploy changes: each new model's figures, its fit, its rollout and its cost."""

import json
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stacks.config.promotion import ComparedFigures, StoredComparison
from stacks.lifecycle.gate import Admission
from stacks.workloads.serving.fit import ServerFit
from stacks.workloads.serving.server import Server
from trainer.datasets.rows import counted
from trainer.runs.verdict import HEADLINES
from tunestack.plan.forecast import words
from tunestack.plan.review.spans import code
from tunestack.terraform import ResourceChange

Facts = Mapping[str, Any]  # of a server, in Terraform's state
FINDINGS = {
    "better": "It is **better** than {}.",
    "no clear change": "It is **neither better nor worse** than {}, beyond noise.",
    "same weights": "It has **the same weights** as {}.",
    "worse": "It is **worse** than {}, beyond noise.",
    "can't be compared": "It **can't be compared** with {}",
}


@dataclass(frozen=True)
class ServerChange:
    """A server that a plan adds, changes or removes."""

    before: Facts
    after: Facts

    @classmethod
    def among(cls, changes: Iterable[ResourceChange]) -> list["ServerChange"]:
        found = (cls(_facts(change.before), _facts(change.after)) for change in changes)
        return [each for each in found if each.before or each.after]

    @property
    def name(self) -> str:
        return str((self.after or self.before)["server"])

    def differs_in(self, key: str) -> bool:
        return bool(self.before.get(key) != self.after.get(key))


def _facts(attributes: Facts) -> Facts:
    facts = attributes.get("triggers_replace") or {}
    return facts if "server" in facts else {}


def monthly_cost(resources: Iterable[ResourceChange]) -> str:
    """Returns a sentence on all of the environment's servers, before the plan is applied and after."""
    servers = ServerChange.among(resources)
    before, after = (
        _total(side) for side in ([each.before for each in servers], [each.after for each in servers])
    )
    if after == words.UNKNOWN:
        return "What the servers cost is unknown, because a pool has no price; set its usd_per_hour."
    change = "" if before == after else f", from {before}"
    return f"The servers cost up to **{after} a month**{change}, whether or not they are asked."


def _total(servers: Iterable[Facts]) -> str:
    prices = [json.loads(facts["usd_per_month"]) for facts in servers if facts]
    return words.usd(None if None in prices else sum(prices))


def section(
    changes: list[ServerChange], admissions: Mapping[str, Admission], interrupted: Container[str], most: int
) -> Iterator[str]:
    """Lists up to `most` servers, and as many of each one's scores."""
    yield from (
        "### Servers",
        "",
        "| | Server | Model | On | Fit | A month, at most |",
        "|---|---|---|---|---|--:|",
    )
    for change in changes[:most]:
        cells = ["Removed", code(change.name), code(change.before.get("model")), "", "", ""]
        if change.after:
            server = admissions[change.name].server
            cells[0] = "Changed" if change.before else "New"
            cells[2:] = (
                code(server.model.pin),
                words.replicas(server),
                f"fits: {ServerFit(server)}",
                words.usd(server.usd_per_month),
            )
        yield f"| {' | '.join(cells)} |"
    yield ""
    for change in changes[:most]:
        if not change.after:
            yield from (f"**{code(change.name)} stops answering.** Its promoted models are kept.", "")
            continue
        admission = admissions[change.name]
        yield from (f"#### {code(change.name)}", "")
        if change.differs_in("model"):
            if change.before and not admission.decision.comparison:
                yield from (f"It replaces {code(change.before['model'])}.", "")
            yield from _of_model(admission, most)
        yield from (
            *(f"- {line}" for line in _of_rollout(change, admission.server, change.name in interrupted)),
            "",
        )


def _of_model(admission: Admission, most: int) -> Iterator[str]:
    decision, model = admission.decision, admission.server.model
    if comparison := decision.comparison:
        finding = FINDINGS[comparison.outcome].format(code(decision.baseline))
        finding += f": {code(comparison.why)}." if comparison.why else ""
        if decision.objects:
            finding += (
                " **The file accepts it.**" if decision.is_accepted else " **So the deploy is refused.**"
            )
        yield from (finding, "")
        yield from _figures(comparison, most)
    elif decision.kind == "first":
        yield from ("It is this name's **first model**, so there is none to compare it with.", "")
    else:
        yield from ("It **has served here before**, so it needs no comparison.", "")
    scores = ", ".join(f"{code(name)} {value:.3f}" for name, value in list(model.scores.items())[:most])
    measured = (
        f"It scored {scores} on {counted(model.scored_rows, 'held-out row')} of its own"
        if scores
        else "Its run has no scores"
    )
    verdict = f". The run's verdict: {HEADLINES[model.verdict]}" if model.verdict in HEADLINES else ""
    yield f"- {measured}{verdict}."
    yield f"- Forgetting: {_forgetting(admission, most)}"


def _figures(comparison: StoredComparison, most: int) -> Iterator[str]:
    if not comparison.scores:
        return
    yield "| Score | Old (95% interval) | New (95% interval) | Rows better | Rows worse | Paired test |"
    yield "|---|--:|--:|--:|--:|---|"
    # If there is no room for all, those that fell come first.
    ordered = sorted(
        comparison.scores.items(),
        key=lambda each: len(comparison.scores) > most and _outcome(each[1]) != "**worse**",
    )
    for name, each in ordered[:most]:
        test, shown = each.test, code(name).replace("|", r"\|")
        rows = f"{test.better:,} | {test.worse:,}"
        yield f"| {shown} | {each.old} | {each.new} | {rows} | {_outcome(each)}, {test.p_text} |"
    asked = f"Both answered {counted(comparison.rows, 'prompt')} that neither was trained on"
    yield from ("", f"- {asked}, and **{comparison.worse_rows:,} got worse** in some score.")
    if comparison.options:
        yield f"- **The rows or scores were chosen by hand**, with {code(comparison.options)}."


def _outcome(figures: ComparedFigures) -> str:
    return (
        "within noise" if figures.test.within_noise else "better" if figures.test.total > 0 else "**worse**"
    )


def _forgetting(admission: Admission, most: int) -> str:
    own, comparison = admission.server.model.benchmarks, admission.decision.comparison
    if not own:
        return "not measured, since the run has no `eval.benchmarks`."
    parts = []
    for name, each in list(own.items())[:most]:
        old = comparison.old_benchmarks.get(name) if comparison else None
        finding = "**worse**" if each.finding == "worse" else each.finding
        earlier = f"; the old model had {old.after:.3f}" if old else ""
        parts.append(
            f"{code(name)} went from {each.before:.3f} to {each.after:.3f} in training ({finding}{earlier})"
        )
    return f"{', and '.join(parts)}."


def _of_rollout(change: ServerChange, server: Server, loses_nodes: bool) -> Iterator[str]:
    replicas, model = server.settings.replicas, server.model
    for key in ("replicas", "pool", "clients") if change.before else ():
        if change.differs_in(key):
            yield f"`{key}`: {code(change.before[key] or 'none')} → {code(change.after[key] or 'none')}."
    if not replicas:
        yield "**It answers nothing**, since it has no replicas."
    elif change.differs_in("pods"):
        yield (
            f"A new replica takes traffic once it has answered {counted(model.checked_answers, 'question')} "
            f"as the run did, within noise. It has room for {words.cache(server)}."
        )
        if change.before and change.before["replicas"]:
            yield "**It will pause**, since its nodes go first." if loses_nodes else _how_it_rolls(server)
    if not change.before:
        clients = ", ".join(map(code, dict.fromkeys([server.target.namespace, *server.settings.clients])))
        yield f"Pods in {clients} can call it at {code(server.url)}."
    if server.on_spot and replicas and change.differs_in("pool"):
        yield "It is on Spot, so a replica stops whenever Google takes its node."


def _how_it_rolls(server: Server) -> str:
    pool = code(server.pool.name)
    if server.pauses:
        return (
            f"**It will pause** until the new replica is ready, since {pool} has no room for that beside "
            "the old one. To avoid that, raise the pool's `max_nodes`."
        )
    if server.surges:
        gives_way = (
            "" if server.target.environment.autopilot else f" If runs fill {pool}, one gives way meanwhile."
        )
        return (
            f"Each old replica serves until a new one is ready, so the rollout drops no request.{gives_way}"
        )
    return f"{pool} has no room to spare, so one replica is replaced at a time, and the others serve."
