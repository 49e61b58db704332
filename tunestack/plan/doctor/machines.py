"""Checks that a pool's zones offer its machine, and that its reservation has room. No API tells the stock."""

from collections.abc import Iterator

from tunestack.plan.doctor.deploy import Deploy, named
from tunestack.plan.doctor.findings import Finding, failed_if


def zones(deploy: Deploy, name: str) -> Iterator[Finding]:
    target, pool, node = deploy.target, deploy.environment.pools[name], deploy.environment.node(name)
    machine, check, autopilot = pool.machine_type(), f"pool {name}", deploy.environment.autopilot
    kinds = [f"machineTypes/{machine.name}", *([f"acceleratorTypes/{node.gpu.label}"] if node.gpu else [])]
    asked = pool.zones_in(target.region)
    lacking = [
        zone
        for zone in asked
        if not all(deploy.find("compute", f"projects/{target.project}/zones/{zone}/{kind}") for kind in kinds)
    ]
    what = f"{machine.name} with {node.gpu.label}" if node.gpu else machine.name
    if not lacking:
        yield Finding(check, "passed", f"{what} is offered in {', '.join(asked)}")
        return
    # GKE refuses a node pool with such a zone, whereas Autopilot looks elsewhere if it may.
    stops = not autopilot or (pool.zones and deploy.pending(name))
    listing = f"gcloud compute machine-types list --filter name={machine.name}"
    fix = f"set pools.{name}.zones to some that `{listing}` shows"
    yield Finding(check, failed_if(stops), f"{what} isn't offered in {', '.join(lacking)}", fix)


def reservation(deploy: Deploy, name: str) -> Iterator[Finding]:
    target, pool = deploy.target, deploy.environment.pools[name]
    check, [zone] = f"reservation {pool.reservation}", pool.zones_in(target.region)
    runs = deploy.pending(name) if pool.capacities == ("reservation",) else []  # Others fall back.
    unusable = failed_if(runs or not deploy.environment.autopilot)
    found = deploy.find("compute", f"projects/{target.project}/zones/{zone}/reservations/{pool.reservation}")
    if not found:
        fix = f"correct pools.{name}.reservation or zones"
        yield Finding(check, unusable, f"{zone} has none of that name", fix)
        return
    if not (held := found.get("specificReservation")):
        yield Finding(check, "unknown", "it reserves no particular machines, so they can't be counted")
        return
    machine, ours = held.get("instanceProperties", {}).get("machineType"), pool.machine_type().name
    count, used = int(held.get("count", 0)), int(held.get("inUseCount", 0))
    if machine and machine != ours:
        fix = f"set pools.{name}.machine to that"
        yield Finding(check, unusable, f"it is for {machine}, not {ours}", fix)
    elif not found.get("specificReservationRequired"):
        fix = f"remove it from pools.{name}: on-demand nodes use it by themselves"
        yield Finding(check, unusable, "it is consumed automatically, and can't be asked for by name", fix)
    elif larger := [run for run in runs if run.compute.nodes > count]:
        fix = "reserve more, or lower compute.nodes"
        yield Finding(check, "failed", f"it holds {count} nodes, too few for {named(larger)}", fix)
    elif found.get("status") != "READY":
        yield Finding(check, "warning", f"it is {found.get('status')}", "runs wait until it is ready")
    else:
        message = f"{count - used} of its {count} nodes are free, and the pool can ask for {pool.max_nodes}"
        yield Finding(check, "passed" if count - used >= pool.max_nodes else "warning", message)
