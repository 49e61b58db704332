"""Ships the launcher in a ConfigMap, for images that aren't ours."""

from stacks.workloads import mounted_source
from stacks.workloads.workload import Manifest, Workload

MOUNT = "/etc/tunestack/launcher"
COMMAND = ["python3", MOUNT]  # Python runs a folder's __main__.py, with the folder on its path.
_BESIDE_THE_LAUNCHER = (
    "activity.py",
    "errors.py",
    "location.py",
    "variables.py",
    "runs/*.py",
    "launch/sshd_config",
)


def needed(workload: Workload) -> bool:
    return bool(workload.run.experiment.image) or workload.compute.runtime in ("jax", "mlx")


def files() -> dict[str, str]:
    return mounted_source.files("launch", *_BESIDE_THE_LAUNCHER)


def config_map(workload: Workload) -> Manifest:
    return workload.manifest("v1", "ConfigMap", data=mounted_source.config_map_data(files()))


def volume(workload: Workload) -> Manifest:
    return mounted_source.volume("launcher", workload.name, files())
