"""Writes the review as Markdown: what is destroyed, servers, runs, the idle cost, and every resource."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stacks.config.catalog import CLUSTER_USD, FILESTORE_USD, NAT_USD, SYSTEM_NODE_USD
from stacks.config.environment import SYSTEM_POOL
from stacks.config.target import Target
from stacks.lifecycle.gate import Admission
from trainer.errors import Problem
from tunestack.plan.doctor.findings import Finding, summary
from tunestack.plan.forecast import diagnosis, words
from tunestack.plan.forecast.run import Forecast
from tunestack.plan.review import servers
from tunestack.plan.review.judge import judged_rows, sends
from tunestack.plan.review.runs import RunChange, run_changes
from tunestack.plan.review.spans import code
from tunestack.terraform import Plan, ResourceChange

MOST_BYTES = 60_000  # a GitHub comment holds 65,536 characters, and the workflow adds a line
MOST_SOURCES = 5  # of a mixture
ACTIONS = ("create", "update", "replace", "delete")
NAMES = {
    "google_container_cluster": "the cluster",
    "google_container_node_pool": "the pool",
    "google_filestore_instance": "the Filestore share",
    "google_secret_manager_secret": "the secret",
    "google_storage_bucket": "the bucket",
    "helm_release": "the release",
}


@dataclass(frozen=True)
class Review:
    """The summary of a deploy's plans that a person approves: what changes, and what it costs."""

    target: Target
    plans: Mapping[str, Plan]
    interrupted: Mapping[str, str]
    """Active runs and servers, each with what would stop it."""
    forecasts: Mapping[str, Forecast]
    """The forecasts of the workspace's runs, by id."""
    findings: Sequence[Finding] = ()
    """The doctor's findings, if it was asked."""
    admissions: Mapping[str, Admission] = field(default_factory=dict)
    """The gate's findings on the servers' pins, by name."""

    @property
    def refused_pins(self) -> list[Problem]:
        return [problem for each in self.admissions.values() for problem in each.problems]

    @cached_property
    def _servers(self) -> list[servers.ServerChange]:
        return servers.ServerChange.among(self.plans["workloads"].changes)

    @cached_property
    def runs(self) -> list[RunChange]:
        return run_changes(self.plans["workloads"].changes)

    @property
    def starting(self) -> list[Forecast]:
        ids = [run.after.run for run in self.runs if run.after]
        return [self.forecasts[id] for id in ids if id in self.forecasts]

    def markdown(self, *, folded: bool = True) -> str:
        """Returns the review, cut to fit a comment: first the list of resources, then every list alike."""
        limits = [(10**6, 10**6), (10**6, 0), *((most, 0) for most in (64, 32, 16, 8, 4, 2, 1))]
        for most, resources in limits:
            text = "\n".join(self._lines(most, resources if folded else None))
            if len(text.encode()) <= MOST_BYTES:
                break
        return text

    @cached_property
    def _changes(self) -> list[tuple[str, ResourceChange]]:
        return [(part, change) for part, plan in self.plans.items() for change in plan.changes]

    @cached_property
    def _refusals(self) -> list[str]:
        items = []
        for problem in (*self.refused_pins, *diagnosis.refusals(self.starting)):
            first, *remedies = str(problem).split("\n  - ")
            items.append("\n  - ".join([f"- {code(first, 600)}", *map(code, remedies)]))
        return items

    @cached_property
    def _diagnosed(self) -> list[str]:
        return [
            f"- {code(each, 600)}" for each in diagnosis.warnings(self.target, list(self.forecasts.values()))
        ]

    def _cost(self) -> Iterator[str]:
        if self._servers:
            yield from (servers.monthly_cost(self.plans["workloads"].resources), "")
        if not self.starting:
            return
        ceiling, expected = words.total_ceiling(self.starting), words.total_expected(self.starting)
        likely = f"are expected to cost **{expected}**, and " if expected else ""
        total = f"The new and changed runs {likely}cost **at most {ceiling}**."
        sentences = [words.NO_PRICE if ceiling == words.UNKNOWN else total, words.downloads(self.starting)]
        yield from (" ".join(filter(None, sentences)), "")

    def _lines(self, most: int, resources: int | None) -> Iterator[str]:
        yield from (f"## Plan for `{self.target.name}`", "")
        if not self._changes:
            yield from ("No changes.", "")
            yield from _section("Warnings", self._diagnosed, most)
            yield from self._doctor(most)
            return
        yield from self._cost()
        yield from _section("Destroyed or replaced", list(self._destroyed()), most)
        if self.interrupted:
            stopped = [f"- {code(run)}: {cause}" for run, cause in self.interrupted.items()]
            yield from _section("Interrupted", stopped, most)
            yield from ("These are active, so `up` goes ahead only with `--interrupt`.", "")
        yield from _section("Refused", self._refusals, most)
        clusters = [change for _, change in self._changes if change.type == "google_container_cluster"]
        if self.target.environment.github and any(change.action == "create" for change in clusters):
            yield "The environment is down, so a merge deploys nothing. This is what `up` would do."
            yield ""
        yield from _section("Warnings", list(self._warnings()), most)
        yield from self._doctor(most)
        yield from _section("Sent to a judge", list(self._judged()), most)
        if self._servers:
            yield from servers.section(self._servers, self.admissions, self.interrupted.keys(), most)
            yield from _rest(len(self._servers) - most)
        yield from self._runs(most)
        yield from self._idle()
        if resources is not None:
            yield from self._resources(resources)

    def _doctor(self, most: int) -> list[str]:
        """Lists the doctor's findings. Those that passed are only counted."""
        order = ("failed", "warning", "unknown")
        items = [
            f"- **{status.capitalize()}**: {code(f'{finding.check}: {finding.words}', 600)}"
            for status in order
            for finding in self.findings
            if finding.status == status
        ]
        return _section("Doctor", [f"- {summary(self.findings)}", *items], most) if self.findings else []

    def _warnings(self) -> Iterator[str]:
        yield from self._diagnosed
        actions = {change.address: change.action for change in self.plans["workloads"].resources}
        recorded = (address for address, action in actions.items() if action == "create")
        if any(actions.get(new.replace(".settings_", ".revision_")) == "no-op" for new in recorded):
            yield (
                "- Runs that an earlier tunestack deployed keep their pods. "
                "An edit of the environment reaches them only if it is made after this deploy."
            )

    def _judged(self) -> Iterator[str]:
        for forecast in self.starting:
            run = forecast.workload.run
            if judge := run.experiment.eval.judge:
                rows = sends(judge, judged_rows(run.experiment, forecast.work))
                key = f" with the secret {code(judge.secret)}" if judge.secret else ""
                yield (
                    f"- {code(run.id)} {rows}{key}, each a prompt with any reference and one answer. "
                    f"What {code(judge.model)} charges for them is in no cost here."
                )

    def _destroyed(self) -> Iterator[str]:
        for part, change in self._changes:
            # A run's own resources are told of under the runs; the workspace's files are only copies.
            of_a_run = part == "workloads" and change.address.partition(".")[2].startswith(("run_", "input_"))
            if change.destroys and change.type != "terraform_data" and not of_a_run:
                name = change.before.get("secret_id") or change.before.get("name")
                what = f"{NAMES[change.type]} {code(name)}" if change.type in NAMES else code(change.address)
                if change.address.startswith("helm_release.serve_"):
                    what = f"the server {code(str(name).removeprefix('serve-'))}"
                cause = f", because of {', '.join(map(code, change.forced_by))}" if change.forced_by else ""
                yield f"- **{'Replaced' if change.action == 'replace' else 'Destroyed'}**: {what}{cause}"

    def _runs(self, most: int) -> Iterator[str]:
        if not self.runs:
            return
        yield from ("### Runs", "")
        rows = [self._row(run) for run in self.runs]
        yield from ("| | Run | On | Fit | Time | Expected | At most |", "|---|---|---|---|---|--:|--:|")
        yield from (*rows[:most], "", *_rest(len(rows) - most))
        notes = list(dict.fromkeys(note for run in self.runs for note in self._notes(run, most)))
        if notes:
            yield from (*notes[:most], "", *_rest(len(notes) - most))
        if self.starting:
            yield from (words.prices(), "")

    def _row(self, run: RunChange) -> str:
        """Returns a run's row of the table. Ids and hardware names are validated, so none holds a `|`."""
        version = run.after or run.before
        assert version
        cells = ["Removed" if not run.after else "Changed" if run.before else "New", code(version.run)]
        if forecast := run.after and self.forecasts.get(version.run):
            fit = forecast.fit
            verdict = f"**{forecast.verdict}**" if fit and fit.verdict != "fits" else forecast.verdict
            cells += [
                words.hardware(forecast.workload),
                f"{verdict}: {(fit.shortages or [fit.device])[0]}" if fit else verdict,
                words.time(forecast),
                words.expected(forecast),
                words.usd(forecast.ceiling_usd),
            ]
        return f"| {' | '.join(cells + [''] * (7 - len(cells)))} |"

    def _notes(self, run: RunChange, most: int) -> Iterator[str]:
        if not run.after:
            yield "- A removed run's folder, with its results, is kept."
            return
        forecast, name = self.forecasts.get(run.after.run), code(run.after.run)
        if forecast:
            swept = ", ".join(code(f"{key}: {value}") for key, value in forecast.workload.run.swept.items())
            yield f"- {name} {_what(forecast)}." + (f" It has {swept}." if swept else "")
        if forecast and forecast.duration:
            yield f"- The time of {code(run.after.experiment)}: {words.phases(forecast.duration)}."
        if run.before:
            same = run.before.run == run.after.run
            what = "keeps its checkpoints" if same else f"starts afresh, in place of {code(run.before.run)}"
            keys = [
                f"  - {code(key)}: {' → '.join('not set' if v is None else code(v) for v in values)}"
                for key, values in run.differences.items()
            ]
            keys = keys[:most] + [f"  - {line}" for line in _rest(len(keys) - most)[:1]]
            unchanged = "  - Its keys are the same, but its pods change with the environment."
            yield "\n".join([f"- {name} {what}:", *(keys or [unchanged])])
        if forecast and (prices := words.both_prices(forecast)):
            yield f"- {code(run.after.experiment)} {prices}."
        if forecast and forecast.no_forecast:
            yield f"- No forecast for {code(run.after.experiment)}: {code(forecast.no_forecast)}"

    def _idle(self) -> Iterator[str]:
        if not self.target.on_gke:
            return
        before, after = _idle_cents(change for plan in self.plans.values() for change in plan.resources)
        old, new = (words.usd(total.total() / 100) for total in (before, after))
        changed = []
        for item in before | after:
            if cents := after[item] - before[item]:
                changed.append(f"{item} {'+' if cents > 0 else '-'}{words.usd(abs(cents) / 100)}")
        items = ", ".join(changed)
        summary = f"{old} → **{new}** a month: {items}." if changed else f"Unchanged: {new} a month."
        yield from ("### Idle cost", "", f"{summary} At us-central1's list prices, without stored data.", "")

    def _resources(self, most: int) -> Iterator[str]:
        counts = Counter(change.action for _, change in self._changes)
        summary = ", ".join(f"{counts[action]} to {action}" for action in ACTIONS if counts[action])
        lines = [f"- {change.action} {code(change.address)} in {part}" for part, change in self._changes]
        listed = lines if most else ["Too many for a comment."]
        yield from (f"<details><summary>Resources: {summary}</summary>", "", *listed, "", "</details>", "")


def _what(forecast: Forecast) -> str:
    """Says what a run trains, how, and on what."""
    experiment = forecast.workload.run.experiment
    model = code(experiment.model) if experiment.model else None
    sources = [code(source.path) for source in experiment.data.sources("train")] if experiment.data else []
    data = ", ".join(sources[:MOST_SOURCES]) + (" and others" if sources[MOST_SOURCES:] else "")
    if experiment.script:
        with_model, on_data = f" with {model}" if model else "", f" on {data}" if data else ""
        return f"runs {code(experiment.script)}{with_model}{on_data}"
    if experiment.generates and experiment.data:
        return f"answers {code(str(experiment.data.prompts))} with {model}: {words.amount(forecast)}"
    return f"trains {model} ({experiment.task}, {experiment.method}) on {data}: {words.amount(forecast)}"


def _section(title: str, items: Sequence[str], most: int) -> list[str]:
    return [f"### {title}", "", *items[:most], "", *_rest(len(items) - most)] if items else []


def _rest(count: int) -> list[str]:
    return [f"And {count:,} more, for which a comment has no room.", ""] if count > 0 else []


def _idle_cents(resources: Iterable[ResourceChange]) -> tuple[Counter[str], Counter[str]]:
    """Returns each item's monthly cost while no run is active, before the plans are applied and after."""
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    for resource in resources:
        for total, attributes in ((before, resource.before), (after, resource.after)):
            for item, usd in _idle_items(resource.type, attributes).items() if attributes else ():
                total[item] += round(usd * 100)
    return before, after


def _idle_items(kind: str, attributes: dict[str, Any]) -> dict[str, float]:
    if kind == "google_container_cluster":
        return {"the cluster's fee": CLUSTER_USD}
    if kind == "google_container_node_pool" and attributes["name"] == SYSTEM_POOL:
        return {"the system node": SYSTEM_NODE_USD}
    if kind == "google_compute_router_nat":
        return {"NAT": NAT_USD}
    if kind == "google_filestore_instance":
        return {"Filestore": attributes["file_shares"][0]["capacity_gb"] * FILESTORE_USD}
    return {}
