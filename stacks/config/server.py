"""Defines and checks an entry of an environment's `serve` block."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from stacks.config.pool import Pool
from trainer.errors import Problem
from trainer.spec import Section
from trainer.spec.promoted import PIN
from trainer.spec.section import ONE_OR_MORE


class ServerSettings(Section):
    """An entry of `serve`: a model that the environment serves under a name."""

    model: str | None = None
    """The pin, which `tunestack promote` writes."""
    pool: str | None = None
    """Omitted: the only one."""
    replicas: int = Field(1, ge=0, le=1000)
    gpus: int | None = Field(None, ge=1, le=16)
    """Of each replica. Omitted: one, or on Autopilot the pool's `gpus_per_node`."""
    cpus: float | None = Field(None, ge=0.2, le=4096)
    """Of each replica on a CPU pool, with that share of the memory. Omitted: half of a node."""
    max_length: int | None = Field(None, ge=16, le=10**8)
    """The most tokens of a request with its answer. Omitted: 8,192, or as the model and its rows need."""
    clients: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    """The namespaces whose pods may call it, beside the environment's own."""
    accept: str | None = None
    """A pin that may be deployed though it is worse, or can't be compared."""
    attempt: int = Field(1, ge=1, le=10**6)
    """Raise it to try a rollout again that was undone."""
    image: str | None = None
    """vLLM's image, if you keep a copy of it. Omitted: the release that tunestack pins."""

    def problems(self) -> Iterator[Problem]:
        for key, pin in ("model", self.model), ("accept", self.accept):
            if pin is not None and not re.fullmatch(PIN, pin, re.ASCII):
                fix = "`tunestack promote` writes one" if key == "model" else "copy the one in `model`"
                yield Problem(f"'{pin}' isn't a pin, of the form NAME/HASH@DIGEST; {fix}", key)

    def pool_problems(self, pool: Pool, gpus: int, *, autopilot: bool) -> Iterator[Problem]:
        """`gpus` are those of one of the pool's nodes."""
        if "flex-start" in pool.capacities:
            yield Problem(
                "flex-start nodes end after seven days; choose a pool with another capacity", "pool"
            )
        for key in ("cpus",) if gpus else ("gpus", "image"):
            if getattr(self, key) is not None:
                yield Problem(f"has no effect on a {'GPU' if gpus else 'CPU'} pool; remove it", key)
        if gpus and self.gpus and self.gpus > gpus:
            yield Problem(f"a node of the pool has only {gpus}; lower it, or choose another pool", "gpus")
        elif gpus and autopilot and self.gpus not in (None, gpus):
            yield Problem(f"on Autopilot a replica takes the pool's {gpus}; remove it", "gpus")
