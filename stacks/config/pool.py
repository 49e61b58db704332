"""Defines and checks a pool: nodes of one kind, which start when a run needs them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import Field, field_validator

from stacks.config.catalog import Capacity, Gpu, Machine, Offer, catalog
from trainer.errors import Problem, suggest
from trainer.spec import Section

DeviceKind = Literal["cpu", "gpu"]
DEFAULT_DISK_GB = 200
# For the names of node pools, which have at most 40 characters.
SUFFIXES = {"on-demand": "demand", "spot": "spot", "flex-start": "flex", "reservation": "reserved"}
QUEUED_SUFFIX = "queued"
LABEL_VALUE = r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)"


@dataclass(frozen=True)
class Node:
    """The resources and the price of one node of a pool."""

    cpus: float
    memory_gb: float
    gpu: Gpu | None
    gpus: int
    machine: Machine | None = None
    """Its machine type; None on an existing cluster."""
    usd_per_hour: float | None = None
    """The price at the dearest capacity, if known. Flex-start and reservations count as on demand."""
    spot_usd_per_hour: float | None = None
    """The lower price that a pool with several capacities pays when it gets Spot."""

    @property
    def device(self) -> DeviceKind:
        return "gpu" if self.gpus else "cpu"


class Pool(Section):
    """An entry of `pools`: nodes of one kind, which start when a run needs them."""

    gpu: str | None = None
    """A GPU of the catalog, such as l4 or a100-80gb."""
    gpus_per_node: int | None = Field(None, ge=1)
    """Omitted: one, or as many as `machine` has."""
    machine: str | None = None
    """A machine type. Omitted: the one that has these GPUs."""
    max_nodes: int = Field(1, ge=1, le=1000)
    capacity: Capacity | tuple[Capacity, ...] = "on-demand"
    """One, or a list that GKE tries in turn, such as [spot, on-demand]."""
    reservation: str | None = None
    """The reservation's name, if `capacity` has `reservation`."""
    zones: tuple[str, ...] = ()
    """Omitted: every zone of the region that has the GPU; without a GPU, zone b."""
    disk_gb: int | None = Field(None, ge=100, le=65536)
    """The boot disk, which holds the downloaded model unless the machine has local SSDs. Omitted: 200."""
    usd_per_hour: float | None = Field(None, ge=0, le=10_000)
    """What one node costs you. Omitted: the catalog's list price, where it has one."""
    cpus: float | None = Field(None, ge=0.1, le=4096)
    """On an existing cluster: the CPUs that a node has free for a run."""
    memory_gb: float | None = Field(None, ge=0.5, le=65536)
    """On an existing cluster: the memory that a node has free for a run."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """On an existing cluster: the labels of the pool's nodes."""

    @field_validator("capacity", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        """Turns a list of one capacity into that capacity, so that the pool keeps its resources."""
        listed = list(value) if isinstance(value, list | tuple) else [value]
        for each in listed or [value]:
            if each not in get_args(Capacity):
                raise ValueError(
                    f"must be one of {', '.join(get_args(Capacity))}, or a list of them, not {each!r}"
                )
            if listed.count(each) > 1:
                raise ValueError(f"has {each} twice; remove one")
        return tuple(listed) if len(listed) > 1 else listed[0]

    @property
    def capacities(self) -> tuple[Capacity, ...]:
        """The pool's capacities, in the order in which they are tried."""
        return self.capacity if isinstance(self.capacity, tuple) else (self.capacity,)

    @property
    def falls_back(self) -> bool:
        return len(self.capacities) > 1

    def node_pools(self, name: str) -> dict[Capacity, str]:
        """Returns the name of each capacity's node pool on GKE Standard."""
        return {each: f"{name}-{SUFFIXES[each]}" if self.falls_back else name for each in self.capacities}

    def zones_in(self, region: str) -> tuple[str, ...]:
        """Returns the zones that its nodes may be in. Not every region has a zone a, but each has b."""
        return self.zones or self.machine_type().zones(region) or (f"{region}-b",)

    @property
    def needs_queue(self) -> bool:
        """Whether a run's nodes must be asked for together, by queued provisioning."""
        return self.capacity == "flex-start" and self.max_nodes > 1

    def machine_type(self) -> Machine:
        """Returns the catalog's machine for a valid pool on GKE."""
        if self.machine:
            return catalog().machines[self.machine]
        machines = catalog().with_gpu(self.gpu or "")
        return next(machine for machine in machines if machine.gpus == (self.gpus_per_node or 1))

    def node(self, region: str | None) -> Node:
        gpus = catalog().gpus
        if region is None:
            assert self.cpus and self.memory_gb
            count = (self.gpus_per_node or 1) if self.gpu else 0
            return Node(self.cpus, self.memory_gb, gpus.get(self.gpu or ""), count, None, self.usd_per_hour)
        machine = self.machine_type()
        offer = machine.regions.get(region, Offer())
        listed = offer.spot_usd if self.capacity == "spot" else offer.usd
        price = listed if self.usd_per_hour is None else self.usd_per_hour
        lower = offer.spot_usd if self.falls_back and "spot" in self.capacities else None
        if lower is not None and price is not None and lower >= price:
            lower = None
        gpu = gpus.get(machine.gpu or "")
        return Node(machine.cpus, machine.memory_gb, gpu, machine.gpus, machine, price, lower)

    def problems_on_existing_cluster(self) -> Iterator[Problem]:
        yield from self._gpu_problems()
        for key in ("cpus", "memory_gb"):
            if getattr(self, key) is None:
                yield Problem("is required on an existing cluster: what a node has free for a run", key)
        for key in self._stated("machine", "capacity", "reservation", "zones"):
            yield Problem("has no effect on an existing cluster; choose nodes with node_selector", key)
        for label, value in self.node_selector.items():
            valid = re.fullmatch(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{LABEL_VALUE}", label, re.ASCII)
            if not (valid and re.fullmatch(f"{LABEL_VALUE}?", value, re.ASCII)):
                rule = "each is at most 63 letters, digits, '-', '_' and '.'"
                yield Problem(f"'{label}: {value}' isn't a label and its value; {rule}", "node_selector")

    def problems_on_gke(self, region: str | None, *, autopilot: bool) -> Iterator[Problem]:
        for key in self._stated("cpus", "memory_gb", "node_selector"):
            yield Problem("is only for an existing cluster; on GKE it follows from gpu or machine", key)
        reserved = "reservation" in self.capacities
        if reserved and not re.fullmatch(r"[a-z][-a-z0-9]{0,62}", self.reservation or ""):
            yield Problem("must be the reservation's name: lowercase letters, digits and '-'", "reservation")
        if self.reservation and not reserved:
            listed = ", ".join(self.capacities)
            yield Problem(f"has no effect with capacity: {listed}; set it to reservation", "reservation")
        if self.falls_back and "flex-start" in self.capacities and self.max_nodes > 1:
            message = "several flex-start nodes come by queued provisioning, which can't fall back"
            yield Problem(f"{message}; use flex-start alone, leave it out, or set max_nodes: 1", "capacity")
        if autopilot and len(self.zones) > 1:
            yield Problem("Autopilot takes one zone or all; name one, or use mode: standard", "zones")
        if shape := [*self._gpu_problems(), *self._machine_problems()]:
            yield from shape
            return
        machine = self.machine_type()
        if autopilot and self.disk_gb and machine.local_ssds:
            yield Problem(
                "has no effect on Autopilot, where this GPU's pods use local SSDs; remove it", "disk_gb"
            )
        if autopilot and self.machine and machine.gpu:
            fix = f"write gpu: {machine.gpu}, gpus_per_node: {machine.gpus} instead, or use mode: standard"
            yield Problem(f"Autopilot chooses GPU machines itself; {fix}", "machine")
        for capacity in self.capacities:
            if capacity not in machine.capacities:
                choices = ", ".join(machine.capacities)
                yield Problem(
                    f"{machine.name} isn't offered as {capacity}; choose from {choices}", "capacity"
                )
        if region:
            yield from self._zone_problems(machine, region)

    def _stated(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) != getattr(Pool(), key)]

    def _gpu_problems(self) -> Iterator[Problem]:
        if self.gpu is not None and self.gpu not in catalog().gpus:
            yield Problem(f"unknown GPU '{self.gpu}'; choose from {', '.join(catalog().gpus)}", "gpu")
        if self.gpus_per_node and not (self.gpu or self.machine):
            yield Problem("needs gpu, to say which", "gpus_per_node")

    def _machine_problems(self) -> Iterator[Problem]:
        machines = catalog().machines
        if self.machine is None:
            counts = sorted({machine.gpus for machine in catalog().with_gpu(self.gpu or "")})
            if self.gpu is None:
                yield Problem("a pool needs gpu (such as l4) or machine (such as c3-standard-44)", "gpu")
            elif counts and (count := self.gpus_per_node or 1) not in counts:
                choices = ", ".join(map(str, counts))
                yield Problem(f"no machine has {count} {self.gpu}; choose from {choices}", "gpus_per_node")
        elif (machine := machines.get(self.machine)) is None:
            family = [name for name, known in machines.items() if self.machine.startswith(f"{known.family}-")]
            choices = ", ".join(family or machines)
            yield Problem(f"unknown machine '{self.machine}'; choose from {choices}", "machine")
        elif self.gpu not in (None, machine.gpu) or self.gpus_per_node not in (None, machine.gpus):
            has = f"{machine.gpus} {machine.gpu}" if machine.gpu else "no GPU"
            yield Problem(f"{machine.name} has {has}; remove machine, or gpu and gpus_per_node", "machine")

    def _zone_problems(self, machine: Machine, region: str) -> Iterator[Problem]:
        key, what = ("machine", machine.name) if self.machine else ("gpu", f"{machine.gpus} {machine.gpu}")
        if region not in catalog().regions:
            if not self.zones:
                fix = f"name the zones that have {what}, or choose another region: "
                yield Problem(f"the catalog lacks {region}; {fix}{suggest(region, machine.regions)}", "zones")
        elif region not in machine.regions:
            here = dict.fromkeys(m.gpu for m in catalog().machines.values() if m.gpu and region in m.regions)
            yield Problem(
                f"{region} has no machine with {what}; {', '.join(machine.regions)} do, "
                f"and {region} has {', '.join(here)}",
                key,
            )
            return
        known = machine.zones(region)
        for zone in self.zones:
            if known and zone not in known:
                yield Problem(f"{zone} has no {machine.name}; choose from {', '.join(known)}", "zones")
            elif not re.fullmatch(f"{re.escape(region)}-[a-z]", zone):
                yield Problem(f"'{zone}' isn't a zone of the region, such as {region}-b", "zones")
        if "reservation" in self.capacities and len(self.zones or known) != 1:
            yield Problem("a reservation is in one zone; name that one", "zones")
