"""Reads catalog.toml, which lists the GPUs and machines that a pool can be made of."""

import datetime
import tomllib
from functools import cache
from pathlib import Path
from typing import Literal

from trainer.spec import Section

Capacity = Literal["on-demand", "spot", "flex-start", "reservation"]


class Gpu(Section):
    """A model of GPU, with its memory, speed and quota."""

    name: str
    label: str
    quota: str
    memory_gb: int
    usable_gib: float
    tflops: float
    sustained: float = 0.6
    link_gb: float = 5
    bf16: bool = True
    flash_attention: bool = True


class Offer(Section):
    """A machine in one region. Prices are for the whole machine and an hour."""

    zones: str = ""
    usd: float | None = None
    spot_usd: float | None = None


class Machine(Section):
    """A Compute Engine machine type that a pool can be made of."""

    name: str
    cpus: int
    memory_gb: int
    gpu: str | None = None
    gpus: int = 0
    preferred: bool = False
    local_ssds: int = 0
    boot_disk: str = "pd-balanced"
    capacities: tuple[Capacity, ...] = ("on-demand", "spot", "flex-start", "reservation")
    fast_network: str | None = None
    autopilot: tuple[int, int] | None = None
    autopilot_disk_gb: int | None = None
    regions: dict[str, Offer]

    @property
    def family(self) -> str:
        return self.name.split("-")[0]

    def zones(self, region: str) -> tuple[str, ...]:
        """Returns the zones known to have this machine; none where the catalog doesn't say."""
        return tuple(f"{region}-{letter}" for letter in self.regions.get(region, Offer()).zones)


class Catalog(Section):
    """The GPUs, machines, regions and prices that tunestack knows."""

    price_date: datetime.date
    regions: tuple[str, ...]
    gpus: dict[str, Gpu]
    machines: dict[str, Machine]

    def with_gpu(self, gpu: str) -> list[Machine]:
        """Returns the machines that have this GPU, the preferred ones first."""
        return sorted((m for m in self.machines.values() if m.gpu == gpu), key=lambda m: not m.preferred)


@cache
def catalog() -> Catalog:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    for kind in ("gpus", "machines"):
        tables[kind] = {name: {"name": name, **row} for name, row in tables[kind].items()}
    return Catalog.model_validate(tables)


HOURS = 730  # in a month

# For a month.
CLUSTER_USD = 0.10 * HOURS
SYSTEM_NODE_USD = 0.067 * HOURS + 50 * 0.10  # an e2-standard-2 and its disk
NAT_USD = (0.0014 + 0.005) * HOURS  # for one node, and one address
SECRET_USD = 0.06  # for each version

# For a GiB and a month.
BUCKET_USD = 0.02
FILESTORE_USD = 0.16
REGISTRY_USD = 0.10

NAT_GIB_USD = 0.045  # for each GiB that passes through
