"""Decides what pods mount: a run's folder and locations, a server's model, and the secrets."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stacks.config.inputs import MOST_FILES, Input
from stacks.config.run import Run
from stacks.config.target import Target
from trainer.errors import Problem
from trainer.location import BucketPath, Location, NfsPath
from trainer.runs.folder import DATASET, MODEL, run_path
from trainer.runs.parents import ParentCandidates
from trainer.sources import archives

BUCKET = "/mnt/bucket"  # the environment's own, writable
BUCKETS = "/mnt/gs"  # a read-only, cached mount of each bucket that the run reads
NFS = "/mnt/nfs"
INPUTS = "/mnt/inputs"  # on an existing cluster, the workspace's files
SECRETS = "/mnt/secrets"

CONFIG_MAP_BYTES = 2**20
CONFIG_MAP_KEY = "content"

_OWNER = ("uid=1000", "gid=1000", "file-mode=664", "dir-mode=775", "implicit-dirs")
# Ranks on other nodes write here too, so nothing about a name may be remembered.
_WRITING = (*_OWNER, "metadata-cache:ttl-secs:0", "metadata-cache:negative-ttl-secs:0")
# Weights are mapped into memory and read out of order, which is slow unless the whole file is fetched first.
_READING = (
    *_OWNER,
    "metadata-cache:ttl-secs:-1",
    "file-cache:max-size-mb:-1",
    "file-cache:cache-file-for-range-read:true",
    "file-cache:enable-parallel-downloads:true",
)


@dataclass(frozen=True)
class Storage:
    """The volumes and mounts of a run's pods, and the paths that they give the run."""

    volumes: list[dict[str, Any]]
    mounts: list[dict[str, Any]]
    annotations: dict[str, str]
    """The annotations that the pod needs for these volumes."""
    output: str
    """The run folder."""
    paths: dict[str, str]
    """Each location as written, hub ids aside, with its path in the pod."""
    parent: ParentCandidates | None = None
    """The runs that `model: run://NAME` stands for."""


@dataclass(frozen=True)
class Upload:
    """One file of the workspace, which is sent to the cluster under a name that its content decides."""

    source: Path
    folder: str
    name: str

    @property
    def object_name(self) -> str:
        return f"inputs/{self.folder}/{self.name}"

    @property
    def id(self) -> str:
        return hashlib.sha256(self.object_name.encode()).hexdigest()[:16]

    def config_map(self, target: Target) -> str:
        return f"{target.prefix}-input-{self.id}"


def uploads(found: Input, staging: Path | None = None) -> list[Upload]:
    """An archive is written into `staging`. Without that folder, only its name is of use."""
    if found.is_packed:
        folder = found.digest[:16]
        archive = archives.pack(found.path, found.named, staging / folder) if staging else found.path
        return [Upload(archive, folder, archives.name_of(found.path))]
    return [Upload(file, found.digest[:16], name) for name, file in found.named.items()]


def through_the_claim(target: Target, found: Input) -> bool:
    """Returns whether the whole input goes to the claim: an archive, or one too large for ConfigMaps."""
    large = (file.stat().st_size > CONFIG_MAP_BYTES for file in found.files)
    return not target.on_gke and (found.is_packed or any(large))


def buckets(run: Run) -> list[str]:
    """Returns the buckets of the run's gs:// locations."""
    return sorted(
        {each.bucket for each in map(Location.parse, run.locations) if isinstance(each, BucketPath)}
    )


class _PodMounts:
    """The storage of a run's pods. It gives their paths, and collects the volumes that those need."""

    def __init__(self, target: Target, run: Run) -> None:
        self.target = target
        self.runs_in_bucket = target.on_gke and run.experiment.compute.storage == "bucket"
        self.volumes: dict[str, tuple[dict[str, Any], bool]] = {}
        """By mount path: the volume, and whether it is read-only."""

    def on_nfs(self, path: str) -> str:
        self.volumes[NFS] = {"name": "nfs", "persistentVolumeClaim": {"claimName": self.target.claim}}, False
        return f"{NFS}/{path}"

    def in_bucket(self, bucket: str, path: str) -> str:
        name = f"gs-{hashlib.sha256(bucket.encode()).hexdigest()[:8]}"
        self.volumes[f"{BUCKETS}/{bucket}"] = _fuse(name, bucket, _READING, readOnly=True), True
        return f"{BUCKETS}/{bucket}/{path}"

    def own_folder(self, run: str) -> str:
        if not self.runs_in_bucket:
            return self.on_nfs(run_path(run))
        self.volumes[BUCKET] = _fuse("bucket", self.target.bucket, _WRITING), False
        return f"{BUCKET}/{run_path(run)}"

    def folder_of(self, run: str) -> str:
        path = run_path(run)
        return self.in_bucket(self.target.bucket, path) if self.runs_in_bucket else self.on_nfs(path)

    def model_of(self, run: str) -> str:
        return f"{self.folder_of(run)}/{MODEL}"

    def uploaded(self, found: Input) -> str:
        target, files = self.target, uploads(found)
        folder, name = found.digest[:16], files[0].name if found.is_packed or found.path.is_file() else ""
        if target.on_gke:
            return self.in_bucket(target.bucket, f"inputs/{folder}/{name}")
        if through_the_claim(target, found):
            return self.on_nfs(f"inputs/{folder}/{name}")
        # Two files with one content share a folder, so each adds to what the other put there.
        empty = {"name": f"input-{folder}", "projected": {"sources": []}}
        sources = self.volumes.setdefault(f"{INPUTS}/{folder}", (empty, True))[0]["projected"]["sources"]
        sources += [source for file in files if (source := _projected(target, file)) not in sources]
        return f"{INPUTS}/{folder}/{name}"


def storage(target: Target, run: Run) -> Storage:
    mounts = _PodMounts(target, run)
    output = mounts.own_folder(run.id)
    # A parent's adapter names its base model by the path that the parent's pods had.
    roots = (root for _, parent in run.model_parents for each in parent.runs for root in each.roots)
    bases = [(str(root.experiment.model), root) for root in roots]
    paths, parent = {}, None
    for location, owner in [*((location, run) for location in run.locations), *bases]:
        if location in owner.inputs:
            paths[location] = mounts.uploaded(owner.inputs[location])
        elif location in owner.experiment.generated_data:
            paths[location] = f"{mounts.folder_of(owner.teacher(location))}/{DATASET}"
        elif location in owner.reward_parents:
            paths[location] = mounts.model_of(owner.reward_parents[location].runs[0].id)
        elif owner.parent and location == owner.experiment.model:
            folders = {each.id: mounts.folder_of(each.id) for each in owner.parent.runs}
            parent = ParentCandidates(location, folders, owner.parent.criterion)
            if not parent.criterion:  # There is one run, and nothing to choose.
                paths[location] = mounts.model_of(owner.parent.runs[0].id)
        elif path := Location.parse(location).mounted(mounts):
            paths[location] = path

    volumes = mounts.volumes
    if target.environment.secrets:
        volumes[SECRETS] = secrets_volume(target), True
    fuse = any(path == BUCKET or path.startswith(BUCKETS) for path in volumes)
    return Storage(
        volumes=[volume for volume, _ in volumes.values()],
        mounts=[
            {"name": volume["name"], "mountPath": path} | ({"readOnly": True} if read_only else {})
            for path, (volume, read_only) in volumes.items()
        ],
        annotations=fuse_sidecar(target) if fuse else {},
        output=output,
        paths={location: path.rstrip("/") for location, path in paths.items()},
        parent=parent,
    )


def problems(target: Target, run: Run) -> Iterator[Problem]:
    """Yields the locations and storage that the run names, and this environment can't give it."""
    no_nfs = f"{target.name} has no NFS; add `nfs: {{size_gb: 1024}}` to the environment"
    if run.experiment.compute.storage == "nfs" and not target.claim:
        yield Problem(no_nfs, "compute.storage")
    for _, parent in run.parents if target.on_gke else ():
        theirs = parent.runs[0].experiment.compute.storage
        if theirs != run.experiment.compute.storage:
            yield Problem(f"must be {theirs}, as for its parent {parent.name}", "compute.storage")
    elsewhere = "a bucket, and name it as gs://" if target.on_gke else "the claim, and name it as nfs://"
    for key, location in run.experiment.locations():
        parsed = Location.parse(location)
        if isinstance(parsed, NfsPath) and not target.claim:
            yield Problem(no_nfs, key)
        elif isinstance(parsed, BucketPath) and not target.on_gke:
            yield Problem(f"an existing cluster mounts no buckets; copy '{location}' to {elsewhere}", key)
        elif location in run.inputs and len(uploads(run.inputs[location])) > MOST_FILES:
            yield Problem(f"'{location}' has more than {MOST_FILES} files; copy it to {elsewhere}", key)


def own_storage(target: Target) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the volume and the writable mount of the bucket, or of an existing cluster's claim."""
    if target.on_gke:
        return _fuse("bucket", target.bucket, _WRITING), {"name": "bucket", "mountPath": BUCKET}
    volume = {"name": "nfs", "persistentVolumeClaim": {"claimName": target.claim}}
    return volume, {"name": "nfs", "mountPath": NFS}


def read_only_folder(
    target: Target, name: str, folder: str, path: str
) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Returns the mount of one folder of that storage at `path`, after its volume if it needs its own."""
    if not target.on_gke:  # A pod that names one claim in two volumes may never start.
        return None, {"name": "nfs", "mountPath": path, "subPath": folder, "readOnly": True}
    volume = _fuse(name, target.bucket, (*_READING, f"only-dir={folder}"), readOnly=True)
    return volume, {"name": name, "mountPath": path, "readOnly": True}


def _fuse(name: str, bucket: str, options: tuple[str, ...], **csi: bool) -> dict[str, Any]:
    attributes = {"bucketName": bucket, "mountOptions": ",".join(options)}
    return {
        "name": name,
        "csi": {"driver": "gcsfuse.csi.storage.gke.io", "volumeAttributes": attributes, **csi},
    }


def fuse_sidecar(target: Target) -> dict[str, str]:
    """Returns the FUSE sidecar's annotations. Autopilot would hold it to its tiny default requests."""
    annotations = {"gke-gcsfuse/volumes": "true"}
    if target.environment.autopilot:
        annotations |= {"gke-gcsfuse/cpu-request": "1", "gke-gcsfuse/memory-request": "4Gi"}
    return annotations


def _projected(target: Target, file: Upload) -> dict[str, Any]:
    return {
        "configMap": {"name": file.config_map(target), "items": [{"key": CONFIG_MAP_KEY, "path": file.name}]}
    }


def secrets_volume(target: Target) -> dict[str, Any]:
    return _secrets(target, target.secrets, target.environment.secrets)


def server_secrets_volume(target: Target) -> dict[str, Any]:
    return _secrets(target, target.server_secret_provider, target.server_secrets)


def _secrets(target: Target, provider: str, names: Sequence[str]) -> dict[str, Any]:
    if not target.on_gke:
        items = [{"key": name, "path": name} for name in names]
        return {"name": "secrets", "secret": {"secretName": target.secrets, "items": items}}
    attributes = {"secretProviderClass": provider}
    csi = {"driver": "secrets-store-gke.csi.k8s.io", "readOnly": True, "volumeAttributes": attributes}
    return {"name": "secrets", "csi": csi}
