"""A replica's two programs on loopback: the real CPU engine, and the check that holds it to a run."""

# ruff: noqa: F811

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import openai
import pytest
from transformers import AutoTokenizer

from tests.fixtures.cluster import eventually
from tests.fixtures.engines import packaged, served
from tests.fixtures.promotable import adapter_run, answer_of, rivals  # noqa: F401
from tests.fixtures.workspace import ROOT, read_lines
from trainer.errors import BadInput
from trainer.runs.replicas import ReplicaRecord, served_digests
from trainer.serve import check
from trainer.serve.replica import require_intact

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def engine(adapter_run, tmp_path_factory):
    top = tmp_path_factory.mktemp("replica")
    with served(adapter_run, top) as (model, port):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        yield model, top / "model", port, client


def test_a_replica_is_ready_once_it_has_matched_the_run_and_records_its_time(engine, tmp_path):
    model, folder, port, _ = engine
    (tmp_path / "price").write_text("3600")
    options = {"name": "router", "pin": model.pin, "port": port, "model": folder}
    options |= {name: tmp_path / name for name in ("records", "price", "passed")}
    command = [sys.executable, "-m", "trainer.serve", *(f"--{key}={value}" for key, value in options.items())]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: options["passed"].exists() or process.poll() is not None, 300)
        finally:
            process.kill()
        assert "12 of 12 answers begin as the run's did" in process.stderr.read()
    [file] = options["records"].glob("replicas/*.json")
    totals = ReplicaRecord.parse(json.loads(file.read_text())).months.values()
    assert sum(each["usd"] for each in totals) == pytest.approx(sum(each["seconds"] for each in totals))
    assert served_digests(f"served/{each.name}" for each in options["records"].glob("served/*")) == [
        model.digest
    ]


def test_a_client_gets_the_scored_answers_with_the_runs_system_prompt_unless_it_has_its_own(
    engine, adapter_run
):
    *_, port, client = engine
    check.EngineClient("router", port).wait()

    def ask(text, *first, **options):
        messages = [*first, {"role": "user", "content": text}]
        reply = client.chat.completions.create(model="router", messages=messages, max_tokens=48, **options)
        return reply.choices[0].message.content.strip()

    asked = {
        f"secret thing {line['prompt'].split()[-1]}": line["after"]
        for line in read_lines(adapter_run / "predictions.jsonl")
    }
    assert len(set(asked.values())) > 1
    assert {text: ask(text) for text in asked} == {text: ask(text, temperature=0) for text in asked} == asked
    text, scored = asked.popitem()
    assert scored not in (
        ask(text, {"role": "system", "content": "Describe thing."}),
        ask(text, temperature=2),
    )


def test_an_engine_that_has_another_model_fails_the_check(engine, rivals, tmp_path, capsys):
    packaged(rivals["right"], tmp_path / "model")
    assert check.main(tmp_path / "model", "router", engine[2]) == 2
    assert "json_fields is 0.000 here and was 1.000, on 12 rows" in capsys.readouterr().err


@pytest.fixture(scope="module")
def right(rivals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("right") / "model"
    return packaged(rivals["right"], folder), folder


@pytest.mark.parametrize(
    ("changed", "answer", "scores", "failure"),
    [
        (2, answer_of("half"), ["json_fields"], None),
        (6, answer_of("half"), ["json_fields"], "json_fields is 0.750 here and was 1.000"),
        (12, answer_of("right")[:-4] + 'yes"}', ["json_fields"], "json_fields is 0.500 here"),
        (6, "Sorry.", [], None),
        (7, "Sorry.", [], "5 of 12 answers begin as the run's did"),
    ],
)
def test_a_few_answers_may_differ_but_no_score_may_fall_beyond_noise(right, changed, answer, scores, failure):
    _, folder = right
    held = replace(check.ReplicaCheck.read(folder / "check.json"), scores=scores)
    given = [{"content": answer}] * changed + [{"content": answer_of("right")}] * (12 - changed)
    tokenizer = AutoTokenizer.from_pretrained(folder / "run/model")
    if failure:
        with pytest.raises(BadInput, match=failure):
            held.judge(tokenizer, given)
    else:
        assert f"{12 - changed} of 12 answers" in held.judge(tokenizer, given)[-1]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("run/model/model.safetensors", lambda old: old[:-1] + bytes([old[-1] ^ 1]), "has changed"),
        ("run/model/chat_template.jinja", None, "has changed"),
        ("check.json", lambda _: b'{"scores": [], "answers": []}', "has changed"),
        ("run/model/adapter_config.json", lambda _: b"{}", "has been added"),
        ("model.json", lambda old: old.replace(b"fp32", b"fp16"), "is missing or damaged"),
    ],
)
def test_a_file_that_is_not_as_it_was_promoted_is_named(right, tmp_path, name, damage, message):
    model, folder = right[0], shutil.copytree(right[1], tmp_path / "model")
    require_intact(folder, model.pin)
    file = folder / name
    if damage:
        file.write_bytes(damage(file.read_bytes() if file.exists() else b""))
    else:
        file.unlink()
    with pytest.raises(BadInput, match=f"{name} .*{message}"):
        require_intact(folder, model.pin)
