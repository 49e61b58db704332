import random

import pytest

from stacks.workspace import Workspace
from tests.fixtures.workspace import DEV
from trainer.errors import BadInput

START = "model: org/model\ndata:\n  train: data/rows.jsonl\n"
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train:\n  learning_rte: 1", ":5: train.learning_rte: unknown key; did you mean 'learning_rate'?"),
        ("learning_rate: 1", ":4: learning_rate: unknown key; it belongs at train.learning_rate"),
        ("model: other/model", ":4: model: is also set on line 1; keep one of them"),
        ("train: {epochs: many}", ":4: train.epochs: must be a number, not 'many'"),
        ("train: {max_steps: 2.5}", "train.max_steps: must be a whole number, not '2.5'"),
        ("train: {seed: true}", "train.seed: must be a whole number, not 'true'"),
        ("train: {learning_rate: inf}", "must be a finite number, not 'inf'"),
        ("train: {learning_rate: .nan}", "must be a number, not '.nan'"),
        ("train: {learning_rate: 1e999}", "must be a finite number"),
        ("train: {learning_rate: -1}", "must be greater than 0, not '-1'"),
        ("train: [epochs]", ":4: train: must be a block of `key: value` lines"),
        ("compute: {kind: pod}", "must be 'job', 'jobset', 'mpijob' or 'trainjob', not 'pod'"),
        ("environments: [dve]", ":4: environments: there is no environment 'dve'; did you mean 'dev'?"),
        (
            "  eval: data/row.jsonl",
            ":4: data.eval: 'data/row.jsonl' doesn't exist; did you mean 'rows.jsonl'?",
        ),
        ("  eval: s3://bucket/rows", "can't be s3://"),
        ("  eval: nfs://../etc/passwd", "must have the form nfs://PATH"),
        (f"  eval: {'a' * 5000}", "doesn't exist"),
        ("env_vars: {RANK: 1}", "env_vars.RANK: is set for you"),
        ("env_vars: {A-B: 1}", "takes only letters, digits and _"),
        ("env_vars: {A: [1]}", "env_vars.A: must be text"),
        ("env_vars:\n  A: !important x", "put the value in quotes"),
        ('env_vars: {A: "\\0"}', "holds a NUL character"),
        ("args: [--fast]", "add `script`, or remove them"),
        ("train:\n\tepochs: 1", ":5: is not valid YAML"),
        ("method:\u00a0full\nlora: {}", "no-break spaces"),
        (BOMB, "more than 10,000 values"),
        ("a: &a [*a]", "an alias holds itself"),
        ("a: " + "[" * 5000, "nests deeper than the limit"),
        ("#" * 70_000, "larger than the limit of 64 KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_place_and_its_fix(workspace, text, expected):
    workspace.write("experiments/x.yaml", START + text)
    (problem,) = workspace.problems()
    assert problem.startswith("experiments/x.yaml")
    assert expected in problem


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b"# later\n", "is empty"),
        (b"- a\n", "`key: value`"),
        (b"a: \xe9\n", "save it as UTF-8"),
    ],
)
def test_a_file_without_keys_is_refused(workspace, content, expected):
    workspace.write("experiments/x.yaml", content)
    (problem,) = workspace.problems()
    assert expected in problem


def test_all_mistakes_in_all_files_are_reported_at_once(workspace):
    workspace.write("environments/dev.yaml", DEV | {"protct": True})
    workspace.write("experiments/a.yaml", "")
    workspace.experiment(
        "b",
        environments=["dev", "prod"],
        data={"train": "gone.jsonl", "eval_fraction": 7},
        train={"epochs": "x", "sead": 1},
        compute={"pool": "l4", "nodes": 5},
    )
    workspace.experiment("c", environments=["dev"], compute={"pool": "l40"})
    with pytest.raises(BadInput) as raised:
        Workspace.load(workspace.root)
    assert {(problem.file.split("/")[1], problem.key) for problem in raised.value.problems} == {
        ("dev.yaml", "protct"),
        ("a.yaml", ""),
        ("b.yaml", "environments"),
        ("b.yaml", "data.train"),
        ("b.yaml", "data.eval_fraction"),
        ("b.yaml", "train.epochs"),
        ("b.yaml", "train.sead"),
        ("b.yaml", "compute.nodes"),
        ("c.yaml", "compute.pool"),
    }


def test_values_follow_the_type_of_their_key(workspace):
    variables = {
        "A": "no",
        "B": "1.10",
        "C": "007",
        "D": "null",
        "E": "",
        "F": "2e-4",
        "G": "12:30",
        "H": "~",
    }
    lines = "".join(f"  {name}: {value}\n" for name, value in variables.items())
    rest = "train: {learning_rate: 2e-4, shuffle: no, max_steps: }\ntrl: {weight_decay: 1e-2}\n"
    workspace.write("experiments/x.yaml", f"{START}env_vars:\n{lines}{rest}")
    experiment = workspace.load().experiment
    assert experiment.env_vars == variables
    assert (experiment.train.learning_rate, experiment.train.shuffle) == (0.0002, False)
    assert experiment.train.max_steps is None
    assert experiment.trl == {"weight_decay": 0.01}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_experiment(workspace, encoding):
    text = START + "env_vars:\n  NOTE: |\n    café\n    two\n"
    workspace.write("experiments/x.yaml", text)
    clean = workspace.load().experiment
    workspace.write("experiments/x.yaml", text.replace("\n", "\r\n").encode(encoding))
    assert workspace.load().experiment == clean


def test_anchors_and_merges_work(workspace):
    pools = "pools:\n  a: &a {gpu: l4, max_nodes: 2}\n  b: {<<: *a, max_nodes: 3}\n"
    workspace.write("environments/dev.yaml", f"project: acme-ml\nregion: us-central1\n{pools}")
    pool = workspace.target().environment.pools["b"]
    assert (pool.gpu, pool.max_nodes) == ("l4", 3)


def test_set_overrides_adds_and_resets_keys(workspace):
    workspace.experiment(train={"epochs": 3})
    sets = ("train.epochs=null", "train.max_steps=20", "lora.targets=[a, b]", "env_vars.A={b: =c} #d")
    experiment = workspace.load(*sets).experiment
    assert (experiment.train.epochs, experiment.train.max_steps) == (None, 20)
    assert experiment.lora.targets == ("a", "b")
    assert experiment.env_vars == {"A": "{b: =c} #d"}


def test_a_mistake_in_set_is_blamed_on_set(workspace):
    workspace.experiment()
    assert workspace.problems("oops", "train.max_step=2") == [
        "--set: oops: write KEY=VALUE, as in train.max_steps=20",
        "--set: train.max_step: unknown key; did you mean 'max_steps'?",
    ]


def test_one_experiment_loads_although_another_is_broken(workspace):
    workspace.experiment()
    workspace.write("experiments/broken.yaml", "{")
    assert workspace.load().name == "x"


def test_an_environment_that_another_ones_pattern_would_match_is_refused(workspace):
    workspace.write("environments/dev-2.yaml", DEV)
    with pytest.raises(BadInput, match=r"dev-2.yaml: `cdktf deploy 'dev-\*'` would deploy this one too"):
        Workspace.load(workspace.root)


def test_no_damage_to_a_file_ends_in_a_traceback(workspace):
    rng = random.Random(0)
    pieces = [*"{}[]:,&*!|>-?#'\"\n\t ", "<<: ", "null", "1e999", "\0", "sweep: ", "- ", "trl: ", "x: y"]
    rest = (
        "environments: [dev]\ncompute: {pool: l4, nodes: 2}\nsweep: {train.seed: [1, 2]}\nlora:\n  rank: 8\n"
    )
    refused = 0
    for _ in range(300):
        text = list(START + rest)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text))
            text[start : start + rng.choice([0, 1, 8])] = rng.choice(pieces)
        workspace.write("experiments/x.yaml", "".join(text))
        try:
            Workspace.load(workspace.root)
        except BadInput:
            refused += 1
    assert 150 < refused < 300
