"""Works out where each of an environment's servers stands, and formats that."""

import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from stacks.cloud.kubernetes_api import Cluster, connect
from stacks.config.target import Target
from stacks.workloads.serving.server import url_of
from trainer.supervisor import objects
from tunestack.servers.live import LiveServer

POLL_SECONDS = 3
UNSETTLED = "starting", "updating"
HEADINGS = "Server", "State", "Ready", "Model", "Address"


@dataclass(frozen=True)
class ServerStatus:
    """A server's row in `tunestack status`."""

    server: str
    state: str
    url: str
    note: str = ""
    """Why it waits or has failed: our words, and on further lines the cluster's own."""
    ready: int = 0
    replicas: int = 0
    serving: list[str] = field(default_factory=list)
    """The pins of the replicas that take traffic."""
    deployed: str | None = None
    """The pin of the last deploy."""


def statuses(target: Target, cluster: Cluster | None, names: Collection[str] = ()) -> list[ServerStatus]:
    """Returns those of the named servers, or of all that are pinned or deployed."""
    live = LiveServer.all_in(cluster)
    return [
        _status(target, live[name])
        if name in live
        else ServerStatus(name, "not deployed", url_of(target, name))
        for name in sorted(live.keys() | target.environment.serve.keys())
        if not names or name in names
    ]


def until_settled(target: Target, names: Collection[str]) -> list[ServerStatus]:
    said: list[str] = []
    while True:
        found = statuses(target, connect(target), names)
        lines = [
            f"{now.server} is {now.state}: {_first_line(now)}" for now in found if now.state in UNSETTLED
        ]
        if not lines:
            return found
        if lines != said:
            print(*(said := lines), sep="\n", file=sys.stderr)
        time.sleep(POLL_SECONDS)


def _status(target: Target, live: LiveServer) -> ServerStatus:
    deployment, ready = live.rollout.deployment, live.ready
    deployed, replicas = deployment["metadata"]["annotations"][objects.PIN], deployment["spec"]["replicas"]
    serving = list(dict.fromkeys(pod.manifest["metadata"]["annotations"][objects.PIN] for pod in ready))
    state, note = _state(live, deployed, serving)
    settings = target.environment.serve.get(live.name)
    if not settings or settings.model != deployed:
        change = f"pins {settings.model}" if settings else "no longer has it"
        note = "\n".join(
            filter(None, [note, f"the environment's file {change}, which the next deploy acts on"])
        )
    return ServerStatus(
        live.name, state, url_of(target, live.name), note, len(ready), replicas, serving, deployed
    )


def _state(live: LiveServer, deployed: str, serving: Sequence[str]) -> tuple[str, str]:
    rollout, replicas = live.rollout, live.rollout.deployment["spec"]["replicas"]
    if failure := rollout.undone or rollout.failure(time.time()):
        then = f"{serving[-1]} goes on serving" if serving else "nothing is served now"
        again = "; revert the pin, or raise its `attempt` to try again" if rollout.undone else ""
        return (
            "failed",
            f"{deployed} takes no traffic: {failure.cause}\n{then}{again}\n{failure.last_words}".strip(),
        )
    if not replicas:
        return "stopped", "its `replicas` is 0"
    new = [pod for pod in rollout.new_pods if "Ready" in objects.conditions(pod)]
    if rollout.is_observed and len(new) == len(live.ready) == replicas:
        return "serving", ""
    return "updating" if serving else "starting", live.why_waiting() or "its replicas are being replaced"


def _first_line(status: ServerStatus) -> str:
    return status.note.partition("\n")[0]


def _cells(now: ServerStatus, quote: Callable[[str], str]) -> tuple[str, ...]:
    models = ", ".join(map(quote, now.serving)) or "-"
    return quote(now.server), now.state, f"{now.ready}/{now.replicas}", models, quote(now.url)


def table(found: Sequence[ServerStatus]) -> str:
    """Returns a row for each, with its notes under it, less any characters that steer a terminal."""
    rows = [tuple(map(str.upper, HEADINGS)), *(_cells(now, str) for now in found)]
    widths, lines = [max(map(len, column)) for column in zip(*rows, strict=True)], []
    for row, note in zip(rows, ["", *(now.note for now in found)], strict=True):
        lines += [
            "  ".join(map(str.ljust, row, widths)).rstrip(),
            *(f"    {line}" for line in note.splitlines()),
        ]
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def markdown(found: Sequence[ServerStatus], code: Callable[[str], str]) -> str:
    """Has only a note's first line, which quotes no row."""
    rows = [HEADINGS, ["---"] * len(HEADINGS), *(_cells(now, code) for now in found)]
    notes = [f"- {code(now.server)}: {code(_first_line(now))}" for now in found if now.note]
    return "\n\n".join(filter(None, ["\n".join(f"| {' | '.join(row)} |" for row in rows), "\n".join(notes)]))
