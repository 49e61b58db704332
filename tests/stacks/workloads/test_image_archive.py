"""A workspace's images count in the run's id, and reach the pod as one file."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from stacks.cloud.claim import upload as claim_upload
from stacks.workloads import volumes
from tests.fixtures.images import png
from tests.fixtures.workspace import pod_specs
from trainer import variables
from trainer.datasets.files import listing
from trainer.datasets.image_files import image_files
from trainer.datasets.reader import RowReader
from trainer.sources.locations import local_path
from trainer.spec.inputs import require_unchanged
from tunestack.terraform import synthesized


def write(workspace, count, location="shots/rows.jsonl", **keys):
    rows = [{"image": f"all/{n}.png", "question": "What?", "answer": "red"} for n in range(count)]
    red = png("red", (2, 2))
    (workspace.root / "shots/all").mkdir(parents=True)
    for number, row in enumerate(rows):
        (workspace.root / "shots" / row["image"]).write_bytes(red + b"%d" % number)
    workspace.write("shots/rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    workspace.experiment(data={"train": location} | keys, environments=["dev"], compute={"pool": "cpu"})


def write_documents(workspace, count):
    for number in range(count):
        workspace.write(f"shots/page {number}.md", f"Page {number}")
    workspace.experiment(data={"train": "shots"}, environments=["dev"], compute={"pool": "cpu"})


def arrives(workspace, archive, monkeypatch):
    """Reads the rows as the pod would, without the workspace. Returns their images, or else their texts."""
    run = workspace.load(env="dev")
    (container,) = next(iter(pod_specs(workspace.render()[-1])))["containers"]
    given = {each["name"]: each.get("value") for each in container["env"]}
    ((location, path),) = json.loads(given[variables.PATHS]).items()
    (upload,) = volumes.uploads(run.inputs[location])
    assert path.endswith(f"/{upload.object_name}") and archive.name == upload.name
    (workspace.root / "shots").rename(workspace.root / "gone")
    monkeypatch.setenv(variables.PATHS, json.dumps({location: str(archive)}))
    monkeypatch.setenv(variables.DIGESTS, given[variables.DIGESTS])
    monkeypatch.setenv(variables.SCRATCH, str(workspace.root / "scratch"))
    require_unchanged(run.recipe, local_path, image_files)
    reader, files = RowReader(run.recipe.data, "sft", "train"), listing(location, "train").files
    examples = [example for file in files for *_, example in reader.examples(file)]
    texts = [example.answer[0]["content"] for example in examples]
    return [image.read() for example in examples for image in example.images] or texts


def test_the_id_counts_the_images_that_the_rows_name_and_no_others(workspace):
    write(workspace, 2)
    first = workspace.load().id
    (workspace.root / "shots/all/other.png").write_bytes(png("blue"))
    assert workspace.load().id == first
    (workspace.root / "shots/all/1.png").write_bytes(png("blue"))
    assert workspace.load().id != first
    assert not workspace.load("data.ignore_columns=image").inputs["shots/rows.jsonl"].images


def test_a_folder_of_more_files_than_may_be_uploaded_travels_as_one(workspace, monkeypatch):
    write(workspace, volumes.MOST_FILES + 1, "shots")
    (upload,) = volumes.uploads(workspace.load(env="dev").inputs["shots"], workspace.root / "staging")
    assert len(set(arrives(workspace, upload.source, monkeypatch))) == volumes.MOST_FILES + 1


@pytest.mark.models
@pytest.mark.usefixtures("deploy_tools")
def test_five_thousand_images_are_one_resource(workspace, monkeypatch):
    write(workspace, 5000)
    with synthesized(workspace.root, workspace.target(), "offline") as stacks:
        resources = json.loads((stacks["workloads"].folder / "cdk.tf.json").read_text())["resource"]
        (upload,) = resources["google_storage_bucket_object"].values()
        assert len(set(arrives(workspace, Path(upload["source"]), monkeypatch))) == 5000


@pytest.mark.parametrize(("writes", "count"), [(write, 3), (write_documents, volumes.MOST_FILES + 1)])
def test_an_existing_clusters_claim_gets_the_one_archive(workspace, monkeypatch, writes, count):
    cluster = {"context": "kind", "namespace": "ml", "volume_claim": "results"}
    pools = {"cpu": {"cpus": 2, "memory_gb": 4}}
    workspace.write(
        "environments/dev.yaml", {"existing_cluster": cluster, "image": "trainer:1", "pools": pools}
    )
    writes(workspace, count)
    folder, written = workspace.root / "claim", []

    def copy(name, source):
        (folder / name).parent.mkdir(parents=True)
        written.append(shutil.copyfile(source, folder / name))

    claim = SimpleNamespace(name="results", holds=lambda *_: False, write=copy)
    monkeypatch.setattr("stacks.cloud.claim.pod.opened", lambda *_: nullcontext(claim))
    monkeypatch.setattr("kubernetes.config.new_client_from_config", lambda *_: None)
    (found,) = workspace.load(env="dev").inputs.values()
    assert volumes.through_the_claim(workspace.target(), found)
    claim_upload.main(claim_upload.argument(workspace.target(), found, "", workspace.root / "staging"))
    assert len(set(arrives(workspace, *written, monkeypatch))) == count
