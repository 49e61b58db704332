"""Resolves a command's RUN, which is a run folder, NAME/HASH or an experiment's name, to runs."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stacks.workspace import SUFFIXES
from trainer.errors import BadInput, Problem, suggest
from trainer.runs.folder import RUNS, is_run_folder
from trainer.runs.record import LocalFiles, RunRecord
from tunestack.runs.handle import RunHandle
from tunestack.runs.site import RunSite


def find(
    site: RunSite, names: Sequence[str], elsewhere: str = "look in an environment with --env"
) -> list[RunHandle]:
    """`elsewhere` is how the command gets at a run that isn't on this machine."""
    found: dict[Path | str, RunHandle] = {}
    problems: list[Problem] = []
    for name in names:
        try:
            for each in _named(site, name, elsewhere):
                found[each.files.path.resolve() if isinstance(each.files, LocalFiles) else each.id] = each
        except BadInput as error:
            problems += error.problems
    if problems:
        raise BadInput(*problems)
    return list(found.values())


def find_with_claim(
    site: RunSite, names: Sequence[str], useful: Callable[[RunHandle], bool] | None = None
) -> list[RunHandle]:
    """Finds these runs, or all, and opens the claim if one of them is there.

    With `useful`, the claim is opened only for a run that it accepts, and failing to is only a warning.
    """

    def look() -> list[RunHandle]:
        return find(site, names) if names else _all(site)

    try:
        found = look()
    except BadInput:  # The claim may be all that is left of the run.
        needed = not useful and any("/" in name for name in names)
        if not (site.target and site.target.claim and site.open_claim(needed=needed)):
            raise
        return look()
    wanted = any(each.out_of_reach and (not useful or useful(each)) for each in found)
    if wanted or (not found and site.target and not site.target.on_gke):
        return look() if site.open_claim(needed=not useful) else found
    return found


def local_runs(name: str) -> list[RunHandle]:
    """Returns the runs, on this machine, that RUN stands for."""
    return find(RunSite(Path.cwd(), None), [name], "`tunestack fetch` it from its environment")


def local_folders(name: str) -> list[Path]:
    return [Path(str(found.files)) for found in local_runs(name)]


def _all(site: RunSite) -> list[RunHandle]:
    """Returns every run that has left a trace there, or that the workspace deploys there."""
    ids = {*site.deployed, *site.stored}
    for name in site.workspace.experiment_names() if site.target else ():
        ids |= _to_deploy(site, name)
        if isinstance(site.experiment(name), BadInput):
            site.warn(f"the experiment {name} has mistakes; see `tunestack check`")
    return [RunHandle.at(site, id) for id in sorted(ids)]


def _named(site: RunSite, name: str, elsewhere: str) -> list[RunHandle]:
    if is_run_folder(Path(name)):
        return _in_folders(site, [Path(name)])
    experiment, _, hash = name.removeprefix(f"{RUNS}/").rstrip("/").partition("/")
    if Path(name).suffix.lower() in SUFFIXES and name not in site.workspace.experiment_names():
        experiment, hash = name, ""
    known = {*site.deployed, *site.stored, *_to_deploy(site, experiment)}
    if hash:
        ids = [id for id in known if id == f"{experiment}/{hash}"]
    else:
        # A run stays current while it is deployed, though its file may have been edited or removed since.
        ids = [run.id for run in site.current(experiment) if run.id in known]
        ids += [id for id in site.deployed if id.startswith(f"{experiment}/") and id not in ids]
    if ids and (hash or not name.startswith(f"{RUNS}/")):
        return [RunHandle.at(site, id) for id in ids]
    if 0 < len(name) < 256 and (folders := sorted(filter(is_run_folder, Path(name).glob("*")))):
        return _in_folders(site, folders)  # a sweep's --output, or runs/NAME
    raise _unknown(site, name, experiment, known, elsewhere)


def _unknown(site: RunSite, name: str, experiment: str, known: set[str], elsewhere: str) -> BadInput:
    where = f"in {site.target.name}" if site.target else "on this machine"
    if others := sorted(id for id in known if id.startswith(f"{experiment}/")):
        what = f"no run of {name} with its present settings" if name == experiment else f"no run '{name}'"
        return BadInput(f"there is {what} {where}; choose from {', '.join(others)}")
    if isinstance(error := site.experiment(experiment), BadInput):
        if experiment in site.workspace.experiment_names() or Path(experiment).suffix == ".yaml":
            return error
        choices = {id.partition("/")[0] for id in known} | set(site.workspace.experiment_names())
        return BadInput(f"there is no run '{name}' {where}; {suggest(experiment, choices)}")
    if site.target:
        fix = f"add {site.target.name} to its `environments`, and run `tunestack up`"
    else:
        fix = f"`tunestack run` it first, or {elsewhere}"
    return BadInput(f"'{name}' has no run {where}; {fix}")


def _in_folders(site: RunSite, paths: list[Path]) -> list[RunHandle]:
    """Returns the runs in local folders. In an environment, each stands for the run of its id there."""
    found = []
    for path in paths:
        id = RunRecord.at(path).run
        if not site.target:
            found.append(RunHandle(id or str(path), site, LocalFiles(path)))
        elif id and id in {*site.deployed, *site.stored}:
            found.append(RunHandle.at(site, id))
        else:
            raise BadInput(f"{path} holds a run that {site.target.name} doesn't have; leave out --env")
    return found


def _to_deploy(site: RunSite, experiment: str) -> set[str]:
    """Returns the ids of the experiment's runs, if it lists the site among its environments."""
    runs = site.current(experiment)
    return {run.id for run in runs if site.target and site.target.name in run.experiment.environments}
