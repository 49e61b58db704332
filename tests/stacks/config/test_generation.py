"""`task: generate` and `data.train: run://NAME`: what is refused, the ids, and what the pods mount."""

import json

import pytest

from stacks.workspace import Workspace
from tests.fixtures.workspace import pod_specs
from trainer import variables
from trainer.supervisor.objects import WAITS_FOR

PROMPTS = {"prompts": "data/rows.jsonl"}
TEACHER = {"task": "generate", "data": PROMPTS}
DEPLOYED = {"environments": ["dev"], "compute": {"pool": "cpu"}}
JUDGE = {"url": "https://judge.example/v1", "model": "m", "rubric": "Is it right?"}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"data": {"train": "data/rows.jsonl"}}, "data.prompts: is required"),
        ({"data": PROMPTS | {"eval_fraction": 0.1}}, "data.eval_fraction: has no effect with task: generate"),
        ({"lora": {"rank": 4}}, "lora: has no effect"),
        ({"train": {"epochs": 2}}, "train.epochs: has no effect"),
        ({"train": {"seed": 2}}, "train.seed: has no effect on greedy answers"),
        ({"eval": {"scores": ["json"]}}, "eval.scores: has no effect"),
        ({"compute": {"sharding": "fsdp"}}, "compute.sharding: has no effect"),
        ({"checkpoint": {"keep": 5}}, "checkpoint.keep: has no effect"),
        ({"method": "full"}, "method: only qlora"),
        ({"generate": {"samples": 3}}, "samples needs a score"),
        ({"generate": {"min_score": 0.5}}, "min_score needs a score"),
        ({"generate": {"samples": 3, "score": "json", "temperature": 0}}, "all samples are the same"),
        ({"generate": {"score": "jsno"}}, "did you mean 'json'"),
        ({"generate": {"score": "nowhere.py:f"}}, "generate.score: 'nowhere.py' doesn't exist"),
        ({"generate": {"score": "judge"}}, "eval.judge: is required"),
        ({"data": {"prompts": "run://a/0123"}}, "data.prompts: can't be run://"),
        ({"compute": {"runtime": "torchtune"}}, "task: only our trainer generates"),
        ({"task": "sft"}, "data.prompts: has an effect only with task: generate"),
    ],
)
def test_a_key_that_would_be_ignored_or_cannot_work_is_refused(workspace, keys, said):
    workspace.experiment(**TEACHER | keys)
    assert said in "\n".join(workspace.problems())


def with_prompt(prompt, **data):
    return {"data": data | ({"prompt": prompt} if prompt else {})}


@pytest.mark.parametrize(
    ("teacher", "student", "said"),
    [
        ({"task": "sft", "data": {"train": "data/rows.jsonl"}}, {}, "teacher writes no answers"),
        ({"sweep": {"generate.max_new_tokens": [5, 6]}}, {}, "teacher is a sweep"),
        ({}, {"task": "dpo"}, "only task: sft trains on the answers"),
        ({}, {"model": "run://teacher"}, "teacher writes answers, and no model"),
        ({}, DEPLOYED, "its parent teacher isn't deployed in dev"),
        ({}, {"data": {"train": "run://teacher", "columns": {"prompt": "q"}}}, "data.columns: has no effect"),
        ({}, with_prompt("{a}", train="run://teacher"), "have whole prompts"),
        (with_prompt("{A} {b}", **PROMPTS), {}, "have only {a}, {b}; set a data.prompt"),
        (with_prompt("{A} {b}", **PROMPTS), with_prompt("{c}", train="run://teacher"), "have only {a}, {b}"),
    ],
)
def test_a_student_that_could_not_read_its_teachers_rows_is_refused_before_either_runs(
    workspace, teacher, student, said
):
    workspace.experiment("teacher", **TEACHER | teacher)
    workspace.experiment(**{"data": {"train": "run://teacher"}} | student)
    assert said in "\n".join(workspace.problems())


def test_all_that_decides_the_answers_counts_in_both_ids_and_nothing_else_does(workspace):
    workspace.experiment(data={"train": [{"path": "run://teacher", "weight": 2}, "data/rows.jsonl"]})
    workspace.write("scores.py", "def mine(completions, **_): ...")

    def ids(**keys):
        workspace.experiment("teacher", **TEACHER | keys)
        return workspace.load(name="teacher").id, workspace.load().id

    own, judged = {"generate": {"score": "scores.py:mine"}}, {"generate": {"score": "judge"}}
    found = [ids(), ids(**own), ids(generate={"max_new_tokens": 5}), ids(**judged, eval={"judge": JUDGE})]
    found.append(ids(**judged, eval={"judge": JUDGE | {"rubric": "Is it kind?"}}))
    workspace.write("scores.py", "def mine(completions, **_): return []")
    found.append(ids(**own))
    assert len({each for pair in found for each in pair}) == 2 * len(found)
    assert ids(compute={"nodes": 2}, checkpoint={"every_minutes": 5}) == found[0]
    assert ids(**judged, eval={"judge": JUDGE | {"url": "https://other.example/v1"}}) == found[3]


def test_a_sweep_of_students_waits_for_one_teacher_and_mounts_its_data_set_alone(workspace):
    workspace.write("big/config.json", "{}")
    workspace.experiment("teacher", **TEACHER, **DEPLOYED, model="big")
    workspace.experiment(data={"train": "run://teacher"}, sweep={"lora.rank": [4, 8]}, **DEPLOYED)
    teacher, *students = Workspace.load(workspace.root).runs("dev")
    assert [student.ancestors for student in students] == [[teacher]] * 2
    objects = workspace.render("sweep=null")
    assert [each["run"] for each in json.loads(objects[-1]["metadata"]["annotations"][WAITS_FOR])] == [
        teacher.id
    ]
    [container] = pod_specs(objects)[0]["containers"]
    paths = json.loads(next(each["value"] for each in container["env"] if each["name"] == variables.PATHS))
    assert paths == {"run://teacher": f"/mnt/gs/{workspace.target().bucket}/runs/{teacher.id}/dataset"}
