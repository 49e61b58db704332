import json
import random
from html.parser import HTMLParser
from itertools import takewhile

import pytest

from tests.fixtures import training
from tests.fixtures.run_folders import run_files, save, scored_files
from trainer.runs.progress_line import parse_last
from tunestack.results.report import plots
from tunestack.runs.same_rows import OTHER_ROWS

MARKUP = '</td></title><b id="mine">{{ 7 * 7 }} &amp; <!-- ü'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.rows, self.texts, self.in_cell = [], [], [], False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.texts.append(data)
        if self.in_cell:
            self.rows[-1][-1] += data

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)


@pytest.fixture
def report(request, tmp_path):
    def make(*runs):
        assert request.getfixturevalue("tunestack")("report", *runs).out == "report.html\n"
        return Page(tmp_path / "report.html")

    return make


def described(run, **recipe):
    return {"run.json": json.dumps({"format": 1, "run": run, "steps": 100, "recipe": recipe})}


def test_the_billed_time_is_split_for_the_runs_that_recorded_it(report, tmp_path):
    billed = {"starting": 360, "training": 2880, "evaluating": 288, "saving": 72}
    for name, keys in {"a": {"billed_seconds": billed, "starts": 2}, "b": {}}.items():
        description = json.dumps({"format": 2, "run": f"x/{name}", "steps": 100, "recipe": {}} | keys)
        save(tmp_path / name, run_files(f"x/{name}", result={"steps": 100}) | {"run.json": description})
    rows = report("a", "b").rows
    at = rows.index(["Run", "Billed time", "Starting", "Training", "Evaluating", "Saving"])
    assert rows[at + 1] == ["x/a", "1h 00m", "6m 00s (10%)", "48m 00s (80%)", "4m 48s (8%)", "1m 12s (2%)"]
    assert rows[at + 2][0] != "x/b" and not any(row[0].startswith(("billed", "starts")) for row in rows)


def test_runs_are_compared(report, tmp_path):
    sample = {"prompt": "Hello?", "reference": "Hi.", "before": "Eh", "after": "Hi."}
    first = run_files("x/a", starts=[(600, 75), (30, None), (90, 0)], result={"samples": [sample]})
    second = run_files(
        "x/b", starts=[(60, 2)], ended={"attempt": 1, "reason": "time", "message": "time is up"}
    )
    save(tmp_path / "a", first | described("x/a", method="lora", train={"seed": 1, "epochs": 2}))
    save(tmp_path / "b", second | described("x/b", method="lora", train={"seed": 2, "epochs": 2}))
    page = report("a", "b")
    assert [row for row in page.rows if row[0] != "Run"] == [
        ["x/a", "finished", "40/100", "not measured"],
        ["x/b", "out of time", "40/100", "-"],
        ["x/a", "0.2500", "200", "12m 00s", "2"],
        ["x/b", "0.2500", "200", "1m 00s", "0"],
        ["Key", "x/a", "x/b"],
        ["train.seed", "1", "2"],
        ["x/a", "2026-01-01 00:10:00", "interrupted", "10m 00s", "50m 00s", "20"],
        ["x/a", "2026-01-01 01:00:30", "lost without notice", "30s", "59m 30s", "40"],
        ["x/b", "2026-01-01 00:01:00", "time is up", "1m 00s", "-", "-"],
        ["x/a", "Hi."],
    ]
    assert (page.count("figure"), page.count("polyline")) == (2, 4)


def test_users_text_stays_text_and_the_page_needs_nothing_else(report, tmp_path):
    sample = dict.fromkeys(("prompt", "reference", "before", "after"), MARKUP + "\ud800")
    ended = {"attempt": 1, "message": MARKUP}
    files = run_files(MARKUP, starts=[(1, 2)], result={"samples": [sample]}, ended=ended)
    save(tmp_path / "a", files | described(MARKUP, trl={MARKUP: MARKUP}))
    save(tmp_path / "b", run_files("x/b"))
    page = report("a", "b")
    assert [f"trl.{MARKUP}", MARKUP, "-"] in page.rows
    assert page.texts.count(MARKUP + "?") == 4
    assert not page.count("b") and not page.count("script")
    assert not {"src", "href", "id"} & {name for _, attributes in page.tags for name in attributes}


def labelled(*pairs):
    return [
        {"prompt": f"ticket {n}", "reference": reference, "before": "Eh", "after": after}
        for n, (reference, after) in enumerate(pairs)
    ]


def test_a_sweep_leads_with_its_best_runs_wrong_rows_then_the_figures_and_what_changed(report, tmp_path):
    rows = labelled(("bug", "bug\n"), ("bug", "bill"), ("bill", "<think>bug</think> bill"), ("bill", "No"))
    for name, after, seed in ("a", [1, 0, 0, 0], 1), ("b", [1, 0, 1, 0], 2):
        recipe = {"eval": {"scores": ["exact_match"]}, "train": {"seed": seed}}
        save(tmp_path / name, scored_files(f"x/{name}", after, before=[0, 1, 0, 0], rows=rows, recipe=recipe))
    page = report("a", "b")
    changes = ["Prompt", "Reference", "Before training", "After training", "exact_match"]
    assert page.rows[:6] == [
        changes,
        [*rows[1].values(), "1 → 0"],
        [*rows[3].values(), "0 → 0"],
        ["Reference ↓ Answer →", "bill", "bug", "anything else"],
        ["bill", "1", "0", "1"],
        ["bug", "1", "1", "0"],
    ]
    alike = "finished", "40/40", "2.0000 → 0.5000†"
    assert page.rows[13:21] == [
        ["Run", "Rank", "train.seed", "State", "Steps", "Held-out loss", "exact_match", "Verdict"],
        ["x/b", "1", "2", *alike, "0.2500 → 0.5000† (within noise)", "no clear change"],
        ["x/a", "2", "1", *alike, "0.2500 → 0.2500† (within noise)", "no clear change"],
        changes,
        [*rows[1].values(), "1 → 0"],
        changes,
        [*rows[0].values(), "0 → 1"],
        [*rows[2].values(), "0 → 1"],
    ]
    assert any("Its lead over x/a is within the noise of 4 held-out rows" in text for text in page.texts)


@pytest.mark.parametrize(
    ("before", "after", "headline", "listed"),
    [
        ([0] * 30, [0] * 30, "no clear change, so no better than its start", range(10)),
        ([0] * 12, [1] * 11 + [0], "better than its start", [11]),
        ([0, *[1] * 7], [0] * 8, "worse than its start", [*range(1, 8), 0]),
        ([-3, -2, 0], [-1, 0, -2], "no clear change, so no better than its start", [2, 0]),
    ],
    ids=["nothing is right", "all but one are", "those that it lost come first", "a penalty"],
)
def test_the_verdict_comes_first_and_then_the_wrong_rows(report, tmp_path, before, after, headline, listed):
    save(tmp_path / "a", scored_files("x/a", after, before=before))
    page = report("a")
    assert page.texts.index(headline) < page.texts.index("What is still wrong") < page.texts.index("Results")
    shown = takewhile(lambda row: row[0] != "Run", page.rows[1:])
    assert [row[0] for row in shown] == [f"row {n}" for n in listed]


def test_an_answer_is_shown_in_its_parts(report, tmp_path):
    call = {"type": "function", "function": {"name": "refund", "arguments": {"note": MARKUP}}}
    (row,) = labelled(("Done", "unused"))
    row["before_message"] = {"content": "", "reasoning_content": MARKUP, "cut_off": True}
    row["after_message"] = {"content": "One moment.", "tool_calls": [call]}
    save(tmp_path / "a", scored_files("x/a", [0], rows=[row]))
    page = report("a")
    assert page.rows[1][2:4] == [
        f"Reasoning: {MARKUP}Ran out of room",
        f"One moment.Calls {json.dumps(call['function'], ensure_ascii=False)}",
    ]
    assert not page.count("b")


def test_figures_from_other_rows_get_a_table_and_a_plot_of_their_own(report, tmp_path):
    for name, rows in ("a", "first"), ("b", "second"), ("c", "first"):
        held_out = {"fingerprint": rows, "scored_fingerprint": rows}
        save(tmp_path / name, scored_files(f"{name}/1", [1] * 8, held_out=held_out))
    page = report("a", "b", "c")
    assert [row[0] for row in page.rows[:5]] == ["Run", "a/1", "c/1", "Run", "b/1"]
    assert {OTHER_ROWS, "Held-out loss, on other rows"} <= set(page.texts)
    assert OTHER_ROWS not in report("a", "c").texts


def test_free_text_gets_no_confusion_table_and_many_rows_a_small_page(report, tmp_path):
    rows = labelled(*((f"answer {n}", "long " * 1000) for n in range(200)))
    save(tmp_path / "a", scored_files("x/a", [1] * 200, rows=rows))
    text = "".join(report("a").texts)
    assert "200 better and 0 worse" in text and "beyond the noise" in text and "10 of 200 rows" in text
    assert "by reference" not in text and "within noise" not in text and len(text) < 20_000


def test_predictions_and_labels_stay_text(report, tmp_path):
    rows = [row | {"prompt": MARKUP + "\ud800"} for row in labelled(*[(MARKUP, MARKUP), ("b", MARKUP)] * 2)]
    save(tmp_path / "a", scored_files("x/a", [1] * 4, rows=rows, score_errors={"mine": MARKUP}))
    page = report("a")
    assert [MARKUP, "2", "0", "0"] in page.rows and not page.count("b")


def test_answers_before_training_are_shown_for_each_run_if_they_differ(report, tmp_path):
    for name in "a", "b":
        sample = {"prompt": "Hello?", "before": f"{name} before", "after": f"{name} after"}
        save(tmp_path / name, run_files("x/same", result={"samples": [sample]}))
    assert report("a", "b").rows[-2:] == [["a", "a before", "a after"], ["b", "b before", "b after"]]


def test_a_run_with_no_steps_has_a_page_too(report, tmp_path):
    described = '{"format": 1, "run": "x/a", "script": "mine.py"}'
    save(tmp_path / "a", {"run.json": described, "result.json": '{"samples": 3}'})
    assert "No step has been recorded." in report("a").texts


def test_the_use_of_the_device_is_shown_for_the_runs_that_recorded_it(report, tmp_path):
    lines = [{"step": n, "loss": 1, "mfu": 0.42, "peak_memory": 2**30} for n in range(1, 1001)]
    lines[0]["mfu"], lines[500]["peak_memory"] = 0.01, 9.5 * 2**30
    save(tmp_path / "a", run_files("x/a") | {"metrics.jsonl": "\n".join(map(json.dumps, lines))})
    save(tmp_path / "b", run_files("x/b"))
    page = report("a", "b")
    assert [row[3:5] for row in page.rows[3:6]] == [["Median MFU", "Peak GiB"], ["42%", "9.5"], ["-", "-"]]
    texts = [text for text in page.texts if text.strip()]
    for title, top in ("Share of the matmul rate (MFU), %", "50"), ("Peak memory, GiB", "10"):
        assert texts[texts.index(title) + 6] == top  # of six ticks
    assert not {"Median MFU", "Peak memory, GiB"} & set(report("b").texts)


def test_a_long_run_makes_a_small_page(report, tmp_path):
    save(tmp_path / "a", run_files("x/a", done=20_000))
    assert report("a").count("polyline") == 2 and (tmp_path / "report.html").stat().st_size < 30_000


def test_the_output_cant_replace_a_file_of_another_kind(request, tmp_path):
    save(tmp_path / "a", run_files("x/a"))
    shown = request.getfixturevalue("tunestack")("report", "a", "--output", "a/run.json", code=2)
    assert "end it in .html" in shown.err


def test_every_point_lies_within_its_plot_and_higher_values_lie_higher():
    draw = random.Random(0)
    for _ in range(300):
        scale, offset = 10 ** draw.uniform(-9, 9), draw.choice([0, -1, 5])
        spread = draw.choice([0, 1e-12, 1])
        values = sorted(scale * (offset + spread * draw.random()) for _ in range(draw.randint(1, 5)))
        plot = plots.plot("", {0: list(enumerate(values, 1))}, from_zero=draw.random() < 0.5)
        assert all(
            plots.LEFT <= x <= plots.RIGHT and plots.TOP <= y <= plots.BOTTOM for x, y in plot.lines[0]
        )
        heights = [y for _, y in plot.lines[0]]
        assert heights == sorted(heights, reverse=True) and 2 <= len(plot.y.ticks) <= 8


@pytest.mark.slow
def test_a_real_run_is_read_as_the_trainer_writes_it(report, quick_model, tmp_path):
    data = {"train": training.write_rows(tmp_path / "rows.jsonl", training.chats(10)), "eval_fraction": 0.25}
    recipe = {"model": str(quick_model), "data": data, "train": {"max_steps": 3, "global_batch_size": 2}}
    run = training.start(tmp_path / "run", recipe).succeeded()
    page, result = report("run"), run.json("result.json")
    held_out = f"{result['eval_loss_before']:.4f} → {result['eval_loss_after']:.4f}"
    assert (
        page.rows[1][1:] == ["finished", "3/3", held_out, "no clear change"]
        and page.rows[3][1] == f"{result['loss']:.4f}"
    )
    assert (page.count("figure"), page.count("article")) == (6, 2)
    assert run.json("run.json")["steps"] == 3  # `status` needs it before there is a result
    assert parse_last(run.output.encode())[:2] == (3, 3)
