from scripts import image_requirements
from stacks.config import image
from stacks.config.environment import Environment
from stacks.config.target import Target


def test_the_image_has_the_versions_of_the_lock():
    assert image_requirements.FILE.read_text() == image_requirements.requirements(), (
        "run scripts/image_requirements.py"
    )


def test_the_tag_follows_the_sources_and_not_their_caches_or_what_only_a_laptop_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(image, "CONTEXT", tmp_path)
    tag = image.image_tag.__wrapped__
    (tmp_path / "a.py").write_text("1")
    first = tag()
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__/a.pyc").write_text("x")
    (tmp_path / ".a.py.swp").write_text("x")
    (tmp_path / "local").mkdir()
    (tmp_path / "local/merge.py").write_text("x")
    assert tag() == first
    (tmp_path / "a.py").write_text("2")
    assert tag() != first


def test_the_nodes_need_a_grant_on_each_other_repository_of_the_project():
    keys = {"project": "acme-ml", "region": "us-central1", "pools": {"l4": {"gpu": "l4"}}}
    environment = Environment.model_validate(keys | {"image": "us-docker.pkg.dev/acme-ml/team/trainer:1"})
    images = [
        None,
        "python:3.12",
        "europe-west4-docker.pkg.dev/acme-ml/lab/tools/jax:1",
        "europe-west4-docker.pkg.dev/acme-ml/lab/mlx:1",
        "us-docker.pkg.dev/acme-ml-2/theirs/jax:1",
        "us-central1-docker.pkg.dev/acme-ml/tunestack-dev/jax:1",  # The cluster stack grants this one.
    ]
    assert Target("dev", environment).other_repositories(images) == [("europe-west4", "lab"), ("us", "team")]
