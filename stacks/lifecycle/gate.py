"""Checks each pin that is about to deploy: it must be in the environment's storage, and no worse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stacks.cloud.kubernetes_api import Cluster
from stacks.cloud.storage import open_storage
from stacks.config.promotion import GateDecision
from stacks.workloads.serving.server import Server
from trainer.errors import Problem
from trainer.spec.promoted import MODEL_JSON, promoted_path
from trainer.supervisor.objects import PIN


@dataclass(frozen=True)
class Admission:
    """The finding on one server's pin."""

    server: Server
    decision: GateDecision
    missing: Sequence[str] = ()
    """The model's files that the storage lacks, or has with another size."""

    @classmethod
    def offline(cls, server: Server) -> "Admission":
        """Takes the environment for a new one, with its models in place."""
        return cls(server, GateDecision.of(server.promotion, server.settings.accept, ()))

    @property
    def problems(self) -> list[Problem]:
        name, environment, model = self.server.name, self.server.target.name, self.server.model
        messages = [self.decision.refusal(model.pin)]
        if self.missing:
            part = "" if MODEL_JSON in self.missing else f", but for {len(self.missing)} of its files"
            fix = f"run `tunestack promote {model.run} --to {environment} --as {name}`"
            state = f"is in its storage{part}, such as {self.missing[0]}" if part else "isn't in its storage"
            messages.append(f"{model.pin} {state}; {fix}")
        return [
            Problem(each, f"serve.{name}.model", f"environment {environment}") for each in messages if each
        ]


def admissions(servers: Sequence[Server], cluster: Cluster | None) -> dict[str, Admission]:
    """Returns the findings by name. It reads only names and sizes, as a reviewer may.

    A pin that is deployed has passed already, and stands in the way of nothing else.
    """
    deployed = cluster.servers() if cluster and servers else {}
    found, changed = {}, []
    for server in servers:
        if (
            deployed.get(server.name, {}).get("metadata", {}).get("annotations", {}).get(PIN)
            == server.model.pin
        ):
            found[server.name] = Admission(server, GateDecision("current"))
        else:
            changed.append(server)
    if not changed:
        return found
    with open_storage(changed[0].target) as storage:
        for server in changed:
            decision = GateDecision.of(server.promotion, server.settings.accept, storage.served(server.name))
            sizes = storage.folder(promoted_path(server.model.pin)).sizes()
            found[server.name] = Admission(server, decision, _missing(server, sizes))
    return found


def _missing(server: Server, sizes: Mapping[str, int]) -> list[str]:
    wrong = [name for name, file in server.model.loaded.items() if sizes.get(name) != file.bytes]
    return wrong if MODEL_JSON in sizes else [MODEL_JSON, *wrong]
