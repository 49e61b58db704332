"""tunestack as a user installs it: outside the checkout, into a fresh environment."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.fixtures.workspace import ROOT

pytestmark = pytest.mark.install


def requirement(source, folder):
    if source == "git":
        return ROOT.as_uri().replace("file://", "git+file://localhost")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel.as_uri()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_tunestack_does_its_main_job(tmp_path, quick_model, source):
    programs, workspace = tmp_path / "venv/bin", tmp_path / "workspace"
    environ = {name: value for name, value in os.environ.items() if not name.startswith("TUNESTACK_")}

    def run(program, *arguments, code=0):
        cwd = workspace if workspace.exists() else tmp_path
        done = subprocess.run(
            [programs / program, *arguments], cwd=cwd, env=environ, capture_output=True, text=True
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    url = requirement(source, tmp_path)
    run("pip", "install", "--no-compile", f"tunestack @ {url}")
    run("python", "-c", "import torch", code=1)
    assert run("tunestack", "--version").stdout.strip() == version("tunestack")

    run("tunestack", "init", "workspace")
    assert "demo/" in run("tunestack", "check").stdout
    if source == "wheel":  # pip builds the same wheel from the git URL, and the rest takes minutes.
        return

    assert "google_container_cluster" in run("tunestack", "plan", "--env", "dev", "--offline").stdout
    assert (programs.parent / "tools/terraform").is_dir()
    for command in ("run", "data"):
        assert "tunestack[train]" in run("tunestack", command, "demo", code=2).stderr

    run("pip", "install", "--no-compile", "torch==2.13.0", f"tunestack[train] @ {url}")
    small = ("--set", f"model={quick_model}", "--set", "train.max_steps=2")
    folder = workspace / run("tunestack", "run", "demo", *small).stdout.strip()
    assert json.loads((folder / "result.json").read_text())["steps"] == 2
