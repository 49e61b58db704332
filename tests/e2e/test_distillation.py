"""A real teacher and its student on real nodes, from one `up`."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import pytest
from huggingface_hub import constants

from stacks.workloads.volumes import NFS
from tests.e2e.real_site import UP
from tests.fixtures.cluster import eventually
from tests.fixtures.models import LARGER_SMOLLM, SMOLLM
from tests.fixtures.workspace import read_lines

pytestmark = pytest.mark.e2e

CAPITALS = {
    **{"France": "Paris", "Spain": "Madrid", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo"},
    **{"Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo", "Cuba": "Havana", "Greece": "Athens"},
}
PROMPT = "Question {number}: what is the capital of {country}?"


def test_a_teacher_answers_through_a_drain_and_a_student_trains_on_its_answers(real):
    for model in SMOLLM, LARGER_SMOLLM:
        name = f"models--{model.replace('/', '--')}"
        shutil.copytree(
            Path(constants.HF_HUB_CACHE, name), real.machines.shared / "hub" / name, dirs_exist_ok=True
        )
    caches = {"HF_HUB_CACHE": f"{NFS}/hub", "HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": f"{NFS}/cache"}
    rows = [{"number": str(number), "country": country} for number, country in product(range(13), CAPITALS)]
    real.write(
        "data/unlabelled.csv",
        "number,country\n" + "".join("{number},{country}\n".format(**row) for row in rows),
    )
    real.experiment(
        "teacher",
        task="generate",
        model=LARGER_SMOLLM,
        data={"prompts": "data/unlabelled.csv", "prompt": PROMPT, "system": "Be brief."},
        generate={"max_new_tokens": 24},
        compute={"kind": "job", "nodes": 2, "max_restarts": 0},
        env_vars=caches,
    )
    real.experiment(
        "student",
        model=SMOLLM,
        data={"train": "run://teacher", "prompt": PROMPT, "system": "Be brief.", "eval_fraction": 0.1},
        train={"max_steps": 4, "global_batch_size": 4, "learning_rate": 1e-3},
        env_vars=caches,
    )
    real.tunestack(*UP)

    def answered():
        text = "".join(real.kubectl("logs", name, "--tail=5", check=False) for name in real.pods("teacher"))
        return re.search(r"^answered \d+/130", text, re.MULTILINE)

    eventually(answered, 900)
    real.cluster.kubectl("drain", real.nodes[0], "--delete-emptydir-data", "--ignore-daemonsets", "--force")
    real.cluster.kubectl("uncordon", real.nodes[0])
    assert not real.pods("student")
    teacher, student = (
        real.machines.shared / "runs" / each["run"] for each in real.statuses("teacher", "student")
    )
    for folder in teacher, student:
        eventually(lambda: (folder / "result.json").exists() or (folder / "ended.json").exists(), 900)  # noqa: B023
        assert not (folder / "ended.json").exists(), (folder / "ended.json").read_text()
        eventually(lambda: not real.pods("teacher"))
        real.supervise()

    assert "continuing after" in "".join(log.read_text() for log in teacher.glob("logs/*.log"))
    answers = read_lines(teacher / "answers.jsonl")
    assert [{key: line[key] for key in rows[0]} for line in answers] == rows
    assert sum(CAPITALS[line["country"]] in line["answer"] for line in answers) > 0.9 * len(rows)
    result = json.loads((student / "result.json").read_text())
    assert (
        result["rows"]["read"] == json.loads((teacher / "result.json").read_text())["answers"]["kept"] > 100
    )
    assert result["eval_loss_after"] < result["eval_loss_before"]
