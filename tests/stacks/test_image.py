from scripts import image_requirements
from stacks import image


def test_the_image_has_the_versions_of_the_lock():
    assert image_requirements.FILE.read_text() == image_requirements.requirements(), (
        "run scripts/image_requirements.py"
    )


def test_the_tag_follows_the_sources_and_not_their_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(image, "CONTEXT", tmp_path)
    tag = image.image_tag.__wrapped__
    (tmp_path / "a.py").write_text("1")
    first = tag()
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__/a.pyc").write_text("x")
    (tmp_path / ".a.py.swp").write_text("x")
    assert tag() == first
    (tmp_path / "a.py").write_text("2")
    assert tag() != first
