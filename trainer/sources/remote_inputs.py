"""Fingerprints the inputs that a run's id counts by name alone, and finds those that have changed."""

import sys
from collections.abc import Collection, Mapping

from trainer.errors import BadInput
from trainer.location import MODEL_KEYS, Location, names_a_run
from trainer.runs import fingerprints
from trainer.sources.locations import local_path
from trainer.spec import Recipe

Inputs = dict[str, dict[str, str]]  # by key, each location's fingerprint


def fingerprint_of(key: str, location: str) -> str:
    path = local_path(location, key.removeprefix("data."))
    is_model = key in MODEL_KEYS and names_a_run(location)
    return fingerprints.of_model(path) if is_model else fingerprints.of_data(path)


def record_of(recipe: Recipe) -> Inputs:
    """Returns the `inputs` of run.json: the data, the template and the rewards."""
    record: Inputs = {}
    for key, location in recipe.locations():
        decides = key.startswith("data.") or key in ("rewards", "generate.score")
        if decides and Location.parse(location).is_remote:
            record.setdefault(key, {})[location] = fingerprint_of(key, location)
    return record


def changed(recorded: Mapping[str, Mapping[str, str]], keys: Collection[str]) -> list[tuple[str, str]]:
    """Returns the key and the location of each input, of those under `keys`, that has other content now."""
    return [
        (key, location)
        for key in keys
        for location, fingerprint in recorded.get(key, {}).items()
        if fingerprint_of(key, location) != fingerprint
    ]


if __name__ == "__main__":  # for the launcher, which has no clients
    try:
        print(fingerprint_of(*sys.argv[1:]))
    except BadInput as error:
        sys.exit(error.problems[0].message)
