import json
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from stacks.config.document import with_value
from tests.fixtures.configs import LLAMA_1B, LLAMA_8B, LLAMA_70B
from tests.fixtures.models import SMOLLM
from tests.fixtures.workspace import DEV, ROOT
from tunestack.plan.forecast import words
from tunestack.plan.forecast.diagnosis import refusals
from tunestack.plan.forecast.remedies import remedies

pytestmark = pytest.mark.slow

GIB = 2**30


def test_check_gives_memory_by_part_work_time_and_cost(workspace, forecast):
    forecast(words=99, train={"epochs": 2}, compute={"nodes": 2, "max_hours": 10})
    (run,) = json.loads(workspace.tunestack("check", "--json").stdout)["runs"]
    assert (run["fit"], run["rows"], run["steps"], run["tokens"]) == ("fits", 40, 6, 8000)
    assert run["device_bytes_by_part"]["weights"] == pytest.approx(8.03e9 * 2, rel=0.02)
    assert sum(run["device_bytes_by_part"].values()) == run["device_bytes"]["needed"]
    assert run["ceiling_usd"] == pytest.approx(2 * (10 + 1) * 1.124, abs=0.1)
    assert 0 < run["expected_usd"][0] < run["expected_usd"][1] < run["ceiling_usd"]
    shown = workspace.tunestack("check").stdout
    assert f"at most ${run['ceiling_usd']:.2f}" in shown and "assuming" in shown and "2026-" in shown


def test_the_forecast_needs_no_training_library(workspace, forecast):
    forecast()
    absent = (
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'datasets', 'trl', 'peft', 'numpy']))"
    )
    code = f"import sys; {absent}; from tunestack.cli import main; main()"
    shown = subprocess.check_output([sys.executable, "-c", code, "check"], cwd=workspace.root, text=True)
    assert "40 rows, 3 steps, 40,960 tokens" in shown


def test_the_tokens_are_near_those_that_the_trainer_makes(workspace, forecast, tmp_path):
    from huggingface_hub import hf_hub_download

    from trainer.chat.tokenizer import load_tokenizer
    from trainer.sources.locations import resolve_model
    from trainer.tokenize import prepare

    hf_hub_download(SMOLLM, "tokenizer.json")
    source = resolve_model(SMOLLM)
    found = forecast(model=SMOLLM, data={"train": str(ROOT / "data/tickets.jsonl"), "eval_fraction": 0.1})
    recipe = found.workload.run.recipe
    lengths = [
        len(row["input_ids"]) for row in prepare(recipe, load_tokenizer(recipe, source), tmp_path).train
    ]
    assert found.work.rows == len(lengths)
    assert found.work.tokens == pytest.approx(sum(lengths), rel=0.1)
    assert max(lengths) <= found.work.longest < 2 * max(lengths)


def test_data_elsewhere_is_not_read_and_its_length_is_a_stated_assumption(forecast):
    unread = forecast(data={"train": "gs://ours/rows.jsonl"})
    assert (unread.verdict, unread.work.steps, unread.duration) == ("fits", None, None)
    assert "if no row is over 1,024 tokens" in dict(words.details(unread))["Fit"]
    bounded = forecast(data={"train": "gs://ours/rows.jsonl", "max_rows": 160})
    assert bounded.work.steps == 10 and "of 1,024 tokens" in " ".join(bounded.duration.assumptions)


def test_short_rows_fit_where_rows_of_max_length_would_not(forecast):
    keys = {"train": {"max_length": 100_000, "global_batch_size": 2}, "rows": 2}
    assert forecast(words=100, compute={"offload": False}, **keys).verdict == "fits"
    assert forecast(words=100_000, compute={"offload": False}, **keys).verdict == "doesn't fit"
    assert forecast(words=100_000, **keys).fit.layout.offload_activations


def test_broken_rows_are_refused_all_at_once_with_their_lines(workspace, forecast):
    workspace.write("data/a.jsonl", '{"text": "a"}\n{"txet": "b"}\n{"text": "c"}\n{"text\n')
    workspace.write("data/b.jsonl", '{"txet": "b"}\n')
    problems = refusals([forecast(data={"train": "data/a.jsonl", "eval": "data/b.jsonl"})])
    found = {(problem.file, problem.line) for problem in problems}
    assert found == {("data/a.jsonl", 2), ("data/a.jsonl", 4), ("data/b.jsonl", 1)}


def test_a_models_way_through_nat_is_priced_once_for_all_runs(forecast):
    local = forecast()
    fit = replace(local.fit, model=replace(local.fit.model, hub_id="org/llama"))
    assert words.downloads([local]) is None
    said = words.downloads([replace(local, fit=fit)] * 3)
    assert "15.0 GiB of models cross NAT once, for $0.67" in said and "30 days, for $0.30" in said


def test_rows_are_counted_however_many_lines_each_takes(workspace, forecast):
    workspace.write("data/tall.jsonl", (json.dumps({"text": "a", "id": 1}, indent=1) + "\n") * 1500)
    assert forecast(data={"train": "data/tall.jsonl"}).work.rows == 1500


def test_a_mixtures_rows_and_tokens_follow_its_weights(workspace, forecast):
    workspace.write("data/short.csv", "Body\n" + "a a a a\n" * 100)
    short = {"path": "data/short.csv", "weight": 0.5, "max_rows": 80, "columns": {"text": "Body"}}
    work = forecast(rows=20, words=9, data={"train": [{"path": "data/rows.jsonl", "weight": 2}, short]}).work
    assert (work.rows, work.tokens) == (80, 40 * 10 + 40 * 5)


def test_a_run_that_does_not_fit_is_refused_once_for_its_whole_sweep(workspace, forecast):
    forecast()
    keys = {"model": "model", "environments": ["dev"], "method": "full", "compute": {"pool": "l4"}}
    workspace.experiment(**keys, sweep={"train.seed": [1, 2]})
    done = workspace.tunestack("check", "--json", code=2)
    report = json.loads(done.stdout)
    assert [run["fit"] for run in report["runs"]] == ["doesn't fit"] * 2 and len(report["errors"]) == 1
    assert "host memory" in done.stderr and "method: lora ($1.12 an hour, changes the result)" in done.stderr


@pytest.mark.parametrize(
    ("config", "keys", "cheapest"),
    [
        (LLAMA_8B, {"compute": {"micro_batch_size": 8, "gradient_checkpointing": False}}, "remove compute."),
        (LLAMA_8B, {"method": "full"}, "method: lora"),
        (LLAMA_8B, {"compute": {"pool": "t4", "sharding": "ddp"}}, "remove compute.sharding"),
        (LLAMA_70B, {"method": "full", "compute": {"pool": "t4"}}, "pools.larger.gpu"),
    ],
)
def test_each_proposed_change_makes_it_fit_and_the_cheapest_is_first(
    workspace, forecast, config, keys, cheapest
):
    proposed = remedies(forecast(config, **keys).fit)
    assert str(proposed[0]).startswith(cheapest)
    prices = [remedy.usd_per_hour for remedy in proposed if remedy.usd_per_hour]
    assert prices == sorted(prices) and not all(remedy.changes_result for remedy in proposed)
    for remedy in proposed:
        files = {"pools": DEV, "other": keys}
        for key, value in remedy.keys.items():
            file = "pools" if key.startswith("pools.") else "other"
            files[file] = with_value(files[file], tuple(key.split(".")), value)
        workspace.write("environments/dev.yaml", files["pools"])
        assert forecast(config, **files["other"]).verdict == "fits"


def test_check_says_when_the_model_and_a_checkpoint_need_more_disk(workspace, forecast):
    workspace.write(
        "environments/dev.yaml", DEV | {"pools": {"a100": {"gpu": "a100-40gb", "gpus_per_node": 8}}}
    )
    found = forecast(method="full", compute={"pool": "a100"})
    assert found.fit.shortages == [found.fit.disk]
    assert found.fit.disk.needed == pytest.approx(8.03e9 * (2 + 12), rel=0.01)
    assert "pools.a100.disk_gb: 300" in refusals([found])[0].message


def test_checkpoints_must_fit_the_share(workspace, forecast):
    workspace.write("environments/dev.yaml", DEV | {"nfs": {"size_gb": 1024}})
    found = forecast(LLAMA_1B, method="full", checkpoint={"keep": 100}, compute={"storage": "nfs"})
    assert found.fit.shortages == [found.fit.storage]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"config": "{"}, "can't be read"),
        ({"config": "[]"}, "model_type is None"),
        ({"config": {"model_type": "mixtral"}}, "mixtral"),
        ({"model": "gs://ours/model"}, "Google isn't asked offline"),
        ({"model": "run://gone/0123"}, "Google isn't asked offline"),
        ({"model": "org/model"}, "isn't asked offline"),
        ({"script": "program.py"}, "a script"),
    ],
)
def test_without_a_size_there_is_no_forecast_but_a_reason_and_a_ceiling(workspace, forecast, keys, reason):
    workspace.write("program.py", "pass")
    found = forecast(**keys)
    assert reason in found.no_forecast and not refusals([found])
    assert (found.fit, found.expected_usd) == (None, None) and found.ceiling_usd == pytest.approx(
        26 * 1.124, abs=0.1
    )


def test_the_expected_total_allows_a_run_without_a_forecast_its_ceiling():
    known, unknown = (SimpleNamespace(expected_usd=usd, ceiling_usd=10) for usd in [(1, 2), None])
    assert words.total_expected([known, known, unknown]) == "$2.00 to $14.00"
    assert words.total_expected([unknown]) is None


def test_a_high_speed_is_written_out(workspace, forecast):
    workspace.write("environments/dev.yaml", DEV | {"pools": {"h100": {"gpu": "h100", "gpus_per_node": 8}}})
    found = forecast(compute={"pool": "h100"})
    assert re.search(r"of \d+,\d{3} TFLOPS", found.duration.assumptions[0])


@pytest.mark.parametrize(
    ("ceilings", "total"),
    [([1, 2], "$3.00"), ([1, None], "$1.00, not counting 1 run without a price"), ([None], "unknown")],
)
def test_the_total_says_what_it_leaves_out(ceilings, total):
    assert words.total_ceiling(SimpleNamespace(ceiling_usd=usd) for usd in ceilings) == total


def test_a_child_has_the_forecast_of_its_pipelines_base_model(forecast, workspace):
    alone = forecast()
    workspace.experiment("first", model="model", environments=["dev"])
    workspace.experiment("second", model="run://first", environments=["dev"])
    assert forecast(model="run://second").fit.need == alone.fit.need
