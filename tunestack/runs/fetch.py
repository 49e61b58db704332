"""Copies a run's folder from the bucket or the claim to this machine."""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path, PurePosixPath

from stacks.cloud.claim.session import ClaimFiles
from stacks.cloud.runs_bucket import BucketFiles
from trainer.errors import BadInput, Problem
from trainer.runs import integrity, schema
from trainer.runs.folder import (
    ENDED_JSON,
    MARKER,
    MODEL,
    RESULT_JSON,
    RESUMING,
    RUN_JSON,
    START_PREFIX,
    RunFolder,
    parse_json,
    read_json,
)
from trainer.runs.record import LocalFiles, RunRecord
from tunestack.runs.handle import RunHandle


class RunDownload:
    """The download of one run's folder from the bucket or the claim to this machine."""

    def __init__(self, found: RunHandle, target: Path, *, checkpoints: bool) -> None:
        """Lists the run's files and checks the target, and changes nothing yet."""
        self.found, self.target = found, target
        assert isinstance(found.files, BucketFiles | ClaimFiles), "it is in an environment"
        self.files = found.files
        listed = self.files.sizes()
        if not listed:
            raise BadInput(f"{found.id} has written nothing yet; `tunestack status` says why")
        left_out = () if checkpoints else tuple(f"{folder}/" for folder in RESUMING)
        self.wanted = {name: size for name, size in listed.items() if not name.startswith(left_out)}
        for name in self.wanted:
            if name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise BadInput(f"{self.files}{name} has no safe name as a file; rename it in the bucket")
        if target.exists() and not self._is_an_earlier_copy(listed):
            message = f"holds something other than a copy of this run of {found.id}; choose another --output"
            raise BadInput(Problem(message, file=str(target)))

    def _is_an_earlier_copy(self, listed: Mapping[str, int]) -> bool:
        """Tells a copy from a local run, which has the same id and path but starts of its own."""
        local = RunRecord.at(self.target) if self.target.is_dir() else None
        if local and local.starts:
            return {start.began for start in local.starts} <= {s.began for s in self.found.record.starts}
        names = [name for name in LocalFiles(self.target).sizes() if not name.endswith(".part")]
        return bool(local) and all(self._has(name, listed.get(name)) for name in names)

    def run(self) -> None:
        names = [name for name, size in self.wanted.items() if not self._has(name, size)]
        if kept := sorted(self._sound_here(names)):
            print(f"Keeping {', '.join(kept)}: intact here, and different there", file=sys.stderr)
            names = [name for name in names if name not in kept]
        print(f"Fetching {len(names)} of the {len(self.wanted)} files of {self.files}", file=sys.stderr)
        with ThreadPoolExecutor(8) as pool:
            for _, together in groupby(sorted(names, key=_download_order), _download_order):
                list(pool.map(self._download, together))
        if ENDED_JSON not in self.wanted:
            (self.target / ENDED_JSON).unlink(missing_ok=True)
        if RESULT_JSON not in self.wanted:
            print(f"{self.found.id} isn't finished; this is what it has so far.", file=sys.stderr)
        elif RUN_JSON in self.wanted:  # which torchtune doesn't write
            self._require_intact()

    def _sound_here(self, differing: list[str]) -> set[str]:
        """Returns the files of an earlier copy that would be overwritten with damaged ones."""
        sound = set()
        for name in {RUN_JSON, RESULT_JSON} & set(differing):
            if read_json(self.target / name) is not None and parse_json(self.files.read(name)) is None:
                sound.add(name)
        description = parse_json(self.files.read(RUN_JSON)) or read_json(self.target / RUN_JSON) or {}
        recorded = description.get(integrity.MODEL_FILES, {})
        if not schema.misfit(recorded, schema.FILES):
            wanted = {name: entry for name, entry in recorded.items() if f"{MODEL}/{name}" in differing}
            sound |= {f"{MODEL}/{name}" for name in integrity.matching(self.target / MODEL, wanted)}
        return sound

    def _require_intact(self) -> None:
        try:
            integrity.require_finished_intact(RunFolder(self.target))
        except BadInput as error:
            source = f"all of {self.files} was fetched, so the damage is there too"
            raise BadInput(*error.problems, source) from None

    def _has(self, name: str, size: int | None) -> bool:
        path = self.target / name
        return path.is_file() and path.stat().st_size == size and self.files.holds(name, path)

    def _download(self, name: str) -> None:
        path = self.target / name
        part = path.with_name(f".{path.name}.part")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if self.files.download(name, part, self.wanted[name]):
                part.replace(path)
        except OSError as error:
            raise BadInput(Problem(f"{error.strerror}; choose another --output", file=str(path))) from None


def _download_order(name: str) -> tuple[bool, bool, bool]:
    """Sorts start records first, to show whose the folder is, and markers after the files they list."""
    return not name.startswith(START_PREFIX), name == RESULT_JSON, name.endswith(f"/{MARKER}")
