import pytest

from stacks.config.environment import Environment
from stacks.config.experiment import Experiment
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads.volumes import MOST_FILES, problems, storage, uploads

GKE = {"project": "acme-ml", "region": "us-central1", "pools": {"p": {"gpu": "l4"}}}
EXISTING = {
    "existing_cluster": {"context": "c", "namespace": "n", "volume_claim": "results"},
    "pools": {"p": {"cpus": 1, "memory_gb": 1}},
}


def target(keys, **more):
    return Target("dev", Environment.model_validate(keys | more))


def run(root, model="org/model", train="hf://org/rows", **keys):
    return Run("tune", Experiment.model_validate({"model": model, "data": {"train": train}} | keys), root)


def holder(found, path):
    """The volume that a path in the pod is on, and the rest of the path."""
    [mount] = [mount for mount in found.mounts if f"{path}/".startswith(f"{mount['mountPath']}/")]
    [volume] = [volume for volume in found.volumes if volume["name"] == mount["name"]]
    return volume, path.removeprefix(mount["mountPath"]).lstrip("/")


def test_each_location_is_found_on_its_own_volume(tmp_path):
    (tmp_path / "rows.jsonl").write_text("{}\n")
    tune = run(
        tmp_path, "run://base/0123abcd", ["rows.jsonl", "gs://other/a/b.jsonl", "nfs://c.jsonl", "hf://x/y"]
    )
    found = storage(target(GKE, nfs={}), tune)

    def place(path):
        volume, rest = holder(found, path)
        return volume["csi"]["volumeAttributes"]["bucketName"] if "csi" in volume else "claim", rest

    [upload] = uploads(tune.inputs["rows.jsonl"])
    assert {location: place(path) for location, path in found.paths.items()} == {
        "run://base/0123abcd": ("acme-ml-tunestack-dev", "runs/base/0123abcd/model"),
        "rows.jsonl": ("acme-ml-tunestack-dev", upload.object_name),
        "gs://other/a/b.jsonl": ("other", "a/b.jsonl"),
        "nfs://c.jsonl": ("claim", "c.jsonl"),
    }
    assert place(found.output) == ("acme-ml-tunestack-dev", f"runs/{tune.id}")


def test_models_are_read_through_a_cache_and_results_are_written_without_one(tmp_path):
    found = storage(target(GKE), run(tmp_path, "gs://models/llama"))
    model, output = (
        holder(found, path)[0]["csi"] for path in (found.paths["gs://models/llama"], found.output)
    )
    assert model["readOnly"] and "enable-parallel-downloads:true" in model["volumeAttributes"]["mountOptions"]
    assert "readOnly" not in output and "file-cache" not in output["volumeAttributes"]["mountOptions"]
    assert found.annotations == {"gke-gcsfuse/volumes": "true"}  # and so no limits on the sidecar


def test_a_run_that_is_all_on_nfs_has_no_sidecar(tmp_path):
    found = storage(target(GKE, nfs={}), run(tmp_path, compute={"storage": "nfs"}))
    assert "persistentVolumeClaim" in holder(found, found.output)[0]
    assert not found.annotations


def test_on_an_existing_cluster_files_keep_their_names_even_with_one_content(tmp_path):
    (tmp_path / "rows/deep").mkdir(parents=True)
    for name in ("a.jsonl", "b.jsonl", "rows/deep/c.jsonl"):
        (tmp_path / name).write_text("{}\n")
    found = storage(target(EXISTING), run(tmp_path, train=["a.jsonl", "b.jsonl", "rows"]))

    def names(location):
        sources = holder(found, found.paths[location])[0]["projected"]["sources"]
        return [source["configMap"]["items"][0]["path"] for source in sources]

    assert names("a.jsonl") == names("b.jsonl") == ["a.jsonl", "b.jsonl"]
    assert names("rows") == ["deep/c.jsonl"]


def test_on_an_existing_cluster_only_what_no_config_map_holds_goes_through_the_claim(tmp_path):
    (tmp_path / "mixed").mkdir()
    for name, size in (("limit.jsonl", 2**20), ("mixed/over.jsonl", 2**20 + 1), ("mixed/small.jsonl", 1)):
        (tmp_path / name).write_bytes(b"x" * size)
    tune = run(tmp_path, train=["limit.jsonl", "mixed"])
    found = storage(target(EXISTING), tune)
    assert "projected" in holder(found, found.paths["limit.jsonl"])[0]
    volume, folder = holder(found, found.paths["mixed"])
    assert volume["persistentVolumeClaim"] == {"claimName": "results"}
    assert [file.object_name for file in uploads(tune.inputs["mixed"])] == [
        f"{folder}/over.jsonl",
        f"{folder}/small.jsonl",
    ]


@pytest.mark.parametrize(
    ("environment", "keys", "says"),
    [
        (GKE, {"train": "nfs://rows.jsonl"}, "data.train: dev has no NFS"),
        (GKE, {"compute": {"storage": "nfs"}}, "compute.storage: dev has no NFS"),
        (GKE, {"model": "many"}, "name it as gs://"),
        (GKE, {"train": "many"}, None),
        (GKE, {"train": "over.jsonl"}, None),
        (EXISTING, {"model": "gs://models/llama"}, "model: an existing cluster mounts no buckets"),
        (EXISTING, {"train": "over.jsonl"}, None),
        (EXISTING, {"train": "limit.jsonl"}, None),
    ],
)
def test_what_the_environment_cannot_mount_is_refused(tmp_path, environment, keys, says):
    (tmp_path / "limit.jsonl").write_bytes(b"x" * 2**20)
    (tmp_path / "over.jsonl").write_bytes(b"x" * (2**20 + 1))
    (tmp_path / "many").mkdir()
    for number in range(MOST_FILES + 1):
        (tmp_path / f"many/{number}.jsonl").touch()
    found = [str(problem) for problem in problems(target(environment), run(tmp_path, **keys))]
    assert [says in problem for problem in found] == ([True] if says else [])
