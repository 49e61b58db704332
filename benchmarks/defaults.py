"""Compares the chosen epochs, batch size and learning rate with fixed and tuned ones, on small tasks.

    python benchmarks/defaults.py FOLDER GSM8K [NAME...]

FOLDER becomes a workspace, with one experiment for each task and setting. GSM8K is the path of train.jsonl
from github.com/openai/grade-school-math. Each NAME is a pattern of experiments to run, such as `tickets-*`;
without one, all run. The figures are those of the held-out rows, before and after training.
"""

import json
import random
import re
import subprocess
import sys
from calendar import month_name
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import cycle
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TICKETS = Path(__file__).parents[1] / "data/tickets.jsonl"
HELD_OUT = 40
FIXED_RATES = {"sft": 2e-4, "dpo": 5e-6, "kto": 5e-6, "reward": 1e-4}
OPERATIONS = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
THINGS = {
    "A": ("apples", "bread", "cheese", "rice", "onions", "honey"),
    "B": ("hammers", "nails", "saws", "drills", "screws", "pliers"),
    "C": ("shirts", "socks", "coats", "hats", "gloves", "scarves"),
    "D": ("pens", "folders", "staplers", "envelopes", "pencils", "notebooks"),
}
Row = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """A data set, and the setting that the defaults are held against."""

    rows: list[Row]
    """The first are trained on, and the last `held_out` judge."""
    trained: int
    tuned: tuple[int, int, float]
    """Epochs, batch size and learning rate."""
    kind: str = "sft"
    scores: tuple[str, ...] = ("exact_match",)
    held_out: int = HELD_OUT


def shuffled(pairs: Iterator[tuple[str, str]]) -> list[Row]:
    """Returns one row for each distinct prompt, so that none is both trained on and held out."""
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in dict(pairs).items()]
    random.Random(0).shuffle(rows)
    return rows


def dates() -> Iterator[tuple[str, str]]:
    """`7 March 1994` becomes `1994/Mar/07`."""
    for year in range(1950, 2030):
        for month in month_name[1:]:
            for day in range(1, 29):
                yield f"{day} {month} {year}", f"{year}/{month[:3]}/{day:02}"


def orders() -> Iterator[tuple[str, str]]:
    """`Send 12 saws.` becomes `B-12 small`: an aisle to memorise, a number to copy, and a threshold."""
    for aisle, things in THINGS.items():
        for thing in things:
            for count in range(2, 100):
                for wording in "Send {} {}.", "We need {} {}.", "{} {}, please.":
                    yield (
                        wording.format(count, thing),
                        f"{aisle}-{count} {'bulk' if count >= 50 else 'small'}",
                    )


def calculations(problems: list[Row]) -> Iterator[tuple[str, str]]:
    """GSM8K's `48/2` becomes `div 2 48`."""
    for problem in problems:
        for left, sign, right in re.findall(r"<<(\d{1,3})([-+*/])(\d{1,3})=", problem["answer"]):
            yield f"{left}{sign}{right}", f"{OPERATIONS[sign]} {right} {left}"


def preferences() -> list[Row]:
    """An order's own aisle is preferred to another."""
    draws = random.Random(0)
    return [
        {"prompt": row["prompt"], "chosen": aisle, "rejected": draws.choice(sorted(set(THINGS) - {aisle}))}
        for row in shuffled(orders())
        for aisle in row["completion"][0]
    ]


def verdicts() -> list[Row]:
    """The preferred aisle and the other one, by turns, each marked good or bad."""
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row, side in zip(preferences(), cycle(("chosen", "rejected")))
    ]


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def tasks(gsm8k: Path) -> dict[str, Task]:
    problems = read(gsm8k)
    shortest = sorted(problems, key=lambda row: len(row["question"] + row["answer"]))[:100]
    solutions = shuffled((row["question"], row["answer"]) for row in shortest)
    return {
        "dates": Task(shuffled(dates()), 15, (20, 2, 5e-4)),
        "tickets": Task(read(TICKETS), 56, (10, 4, 5e-4), held_out=24),
        "solutions": Task(solutions, 60, (2, 4, 5e-4), scores=()),
        "orders": Task(shuffled(orders()), 400, (2, 4, 5e-4)),
        "calculations": Task(shuffled(calculations(problems)), 3000, (1, 8, 5e-4)),
        "dpo": Task(preferences(), 100, (4, 4, 2e-4), "dpo", scores=()),
        "kto": Task(verdicts(), 200, (2, 4, 2e-4), "kto", scores=()),
        "reward": Task(preferences(), 100, (4, 4, 2e-4), "reward", scores=()),
    }


def write_experiments(folder: Path, name: str, task: Task) -> Iterator[str]:
    """Writes the task's data and its three experiments, and yields their names."""
    for split, rows in ("train", task.rows[: task.trained]), ("eval", task.rows[-task.held_out :]):
        (folder / f"data/{name}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"fixed": (1, 16, FIXED_RATES[task.kind]), "chosen": (), "tuned": task.tuned}
    for setting, values in settings.items():
        experiment = {
            "model": MODEL,
            "task": task.kind,
            # The model's own template, less its system prompt, which is longer than most of these rows.
            "data": {
                "train": f"data/{name}-train.jsonl",
                "eval": f"data/{name}-eval.jsonl",
                "chat_template": "chatml",
            },
            "train": dict(zip(("epochs", "global_batch_size", "learning_rate"), values, strict=False)),
            "eval": {"scores": task.scores, "every_steps": 10**6}
            | ({"max_new_tokens": 16} if task.scores else {}),
        }
        (folder / f"experiments/{name}-{setting}.yaml").write_text(json.dumps(experiment))
        yield f"{name}-{setting}"


def main(folder: Path, gsm8k: Path, patterns: list[str]) -> None:
    for part in "data", "experiments":
        (folder / part).mkdir(parents=True, exist_ok=True)
    names = [each for name, task in tasks(gsm8k).items() for each in write_experiments(folder, name, task)]
    for name in names:
        if any(fnmatch(name, pattern) for pattern in patterns):
            command = [sys.executable, "-m", "tunestack", "run", name]
            run = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
            result = json.loads((folder / run.stdout.strip() / "result.json").read_text())
            figures = {
                key: value for key, value in result.items() if key.startswith(("steps", "eval", "scores"))
            }
            print(name, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or ["*"])
