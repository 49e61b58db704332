"""One case of the benchmark: its sides, their turns, and the table of what they took."""

import sys
import tempfile
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.speed import inputs, work
from benchmarks.speed.side import Failed, Side
from benchmarks.speed.stock import best_settings

GPU = torch.cuda.is_available()


class Case:
    """Starts the sides, which import their libraries and then wait for `run`."""

    def __init__(self, name, folder, model, layers=None, steps=None, data=None, against=None, profiled=GPU):
        kind, method, ranks = name.split("-")
        self.name, self.ranks, self.runs, self.failures, self.rates = name, int(ranks), {}, {}, []
        # A GPU compiles kernels in the first two steps, and the profiler slows the last.
        self.timed = slice(2, -1) if profiled else slice(1, None)
        model = inputs.model_folder(model, layers or (8 if method == "full" else 32), folder)
        count = steps or (10 if GPU else 8 if kind == "short" else 4)
        self.recipe = inputs.recipe_of(model, kind, method, count, data, folder)
        self.steps = inputs.steps_of(self.recipe, folder)
        rows = [row for step in self.steps for row in step]
        self.sides = [
            Side(side, self.recipe, rows, self.ranks, Path(tempfile.mkdtemp(dir=folder)), profiled)
            for side in ["tunestack", *(against or best_settings(kind, GPU))]
        ]

    def run(self, apart):
        for sides in [[side] for side in self.sides] if apart else [self.sides]:
            self.run_together(sides)

    def run_together(self, sides):
        try:
            self._take_turns(sides)
        except Failed as failure:
            self.failures[sides[0].name] = str(failure)
            print(failure, file=sys.stderr)

    def _take_turns(self, sides):
        for side in sides:
            side.wait()
            side.step()  # which loads the model
        for step in range(len(self.steps)):
            if not (GPU and (step or self.rates)):  # large products would heat a GPU, and slow the next step
                self.rates.append(work.matrix_rate(self.recipe.train.precision) * (self.ranks if GPU else 1))
            for side in sides:
                side.step()
        self.runs |= {side.name: side.result() for side in sides}

    @property
    def tokens(self):
        return [sum(len(row["input_ids"]) for row in step) for step in self.steps]

    def speeds(self, side):
        return self._ratios(self.tokens, self.runs[side]["seconds"])

    def share(self, side):
        operations = [work.operations(self.recipe, step) for step in self.steps]
        return median(self._ratios(operations, self.runs[side]["seconds"])) / median(self.rates)

    def leads(self, side):
        return self._ratios(self.runs[side]["seconds"], self.runs["tunestack"]["seconds"])

    def table(self):
        if "tunestack" not in self.runs:
            return f"\n{self.name}: failed"
        lines = [
            f"\n{self.name}: {self.recipe.train.precision}, {mean(self.tokens):,.0f} tokens a step, "
            f"{median(self.rates) / 1e9:,.0f} GFLOPS\n",
            "| Side | Tokens/s | Share of the matrix rate | Peak, GiB | Our lead (least to most) | Losses |",
            "|---|--:|--:|--:|---|---|",
        ]
        for side, run in self.runs.items():
            leads = self.leads(side)
            lines.append(
                f"| {side} | {median(self.speeds(side)):,.0f} | {self.share(side):.0%} "
                f"| {run['peak'] / 2**30:.2f} | {median(leads):.2f} ({min(leads):.2f} to {max(leads):.2f}) "
                f"| {' '.join(f'{loss:.3f}' for loss in run['losses'])} |"
            )
        return "\n".join(lines)

    def _ratios(self, above, below):
        return [first / second for first, second in zip(above, below, strict=True)][self.timed]
