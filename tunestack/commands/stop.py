"""Implements `tunestack stop`, which lets a run save and then ends it."""

from pathlib import Path

from tunestack.commands.options import EnvironmentName, RunNames


def stop(runs: RunNames, env: EnvironmentName) -> None:
    """Let a run's ranks save, and end it. It stays stopped until compute.attempt is raised."""
    from tunestack.runs.find import find
    from tunestack.runs.site import RunSite

    found = find(RunSite(Path.cwd(), env), runs)

    from tunestack.runs.stop import stop

    for outcome in stop(found):
        print(outcome)
