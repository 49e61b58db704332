"""Brings the run that is to be promoted, and its adapter's base, to this machine."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stacks.cloud.claim.session import ClaimFiles
from stacks.workloads.volumes import BUCKETS, NFS
from trainer.errors import BadInput, Problem
from trainer.local.finished import FinishedRun
from trainer.runs.folder import ADAPTER_CONFIG, read_json
from trainer.sources.locations import resolve_model
from trainer.spec.promoted import BASE, RUN
from tunestack.results.best_run import one_run
from tunestack.results.promote.transfer import download
from tunestack.runs.fetch import RunDownload
from tunestack.runs.find import find_with_claim
from tunestack.runs.handle import RunHandle
from tunestack.runs.site import RunSite
from tunestack.runs.sweeps import overview


def candidate(root: Path, name: str, source: str | None, base: str | None, scratch: Path) -> FinishedRun:
    """Returns the run, checked, with the place of its base if that isn't where the adapter says."""
    with RunSite(root, source, ask_cluster=False) as site:
        if source:
            RunDownload(_finished(site, name), scratch / RUN, checkpoints=False).run()
        run = FinishedRun.at(scratch / RUN) if source else one_run(name)
        run.require_model()
        run.require_language_model()
        if base:
            run.require_adapter_for("--base")
        if run.is_adapter and (moved := base or _moved_base(site, run, scratch / BASE)):
            run.require_base(moved)
            return replace(run, moved_base=moved)
        return run


def _finished(site: RunSite, name: str) -> RunHandle:
    """Takes the best of a sweep, as `status` ranks it."""
    shown = overview(find_with_claim(site, [name]))
    rows = list(zip(shown.runs, shown.statuses, strict=True))
    finished = [(found, now) for found, now in rows if found.record.result is not None]
    if not finished:
        shown.require_undamaged()
        raise BadInput(f"'{name}' has no finished run there; `tunestack status` says why")
    best = [found for found, now in finished if now.rank == 1 or len(rows) == 1]
    if len(best) != 1:
        ids = ", ".join(found.id for found, _ in finished)
        raise BadInput(
            f"'{name}' has {len(rows)} runs, and no held-out result to rank them by; name one: {ids}"
        )
    if len(rows) > 1:
        print(f"Using {best[0].id}, the best of the {len(finished)} that have finished.")
    return best[0]


def _moved_base(site: RunSite, run: FinishedRun, copy: Path) -> str | None:
    """An adapter that was trained in a pod names its base by the path that the pod had."""
    config = read_json(run.folder.model / ADAPTER_CONFIG) or {}
    stated = str(config.get("base_model_name_or_path"))
    if not stated.startswith("/") or Path(stated).is_dir():
        return None
    with suppress(BadInput):
        if Path(model := str(run.description.recipe.get("model"))).is_dir():
            run.require_base(model)
            return model
    if stated.startswith(f"{BUCKETS}/"):
        return resolve_model(f"gs://{stated.removeprefix(f'{BUCKETS}/')}").path
    if stated.startswith(f"{NFS}/") and site.target and (site.claim or site.open_claim(needed=True)):
        assert site.claim
        files = ClaimFiles(site.claim, f"{stated.removeprefix(f'{NFS}/').rstrip('/')}/")
        download(files, {name: size for name, size in files.sizes().items() if "/" not in name}, copy)
        return str(copy)
    raise BadInput(Problem(f"the base model of {run.name} isn't at {stated}; give its place", "--base"))
