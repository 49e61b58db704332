"""A GRPO step of our trainer and of stock TRL, taking turns on the same prompts.

See docs/internals/performance.md.

    python -m benchmarks.grpo [--model NAME_OR_FOLDER] [--against SIDE ...]

On a GPU it downloads nothing: the model has random weights, so no completion ends early.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

import torch

from benchmarks.speed import inputs
from benchmarks.speed.side import ALLOCATOR
from trainer import variables
from trainer.model.plan import has_fast_bf16
from trainer.spec import Recipe

GPU = torch.cuda.is_available()
# `rows` is how many completions are trained on at a time; None is all.
_TUNED = {"rows": None if GPU else 4, "attention": "sdpa", "activation_checkpointing": False}
_CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"page_size": 32, "num_blocks": 512, "max_batch_tokens": 512},
}
SETTINGS = {
    "trl-defaults": {"rows": 8, "attention": None},
    "trl": _TUNED,
    "trl-static": {**_TUNED, "cache_implementation": "static"},
    "trl-static-eight": {**_TUNED, "cache_implementation": "static", "rows": 8},
    "trl-eager-two": {**_TUNED, "attention": "eager", "rows": 2},
    "trl-continuous": _TUNED | _CONTINUOUS,
    "trl-continuous-one": _TUNED | _CONTINUOUS | {"rows": 1},
}
TICKETS = Path(__file__).parents[1] / "data/tickets.jsonl"
QUESTIONS = [
    "Why is the sky blue?",
    "A train travels 180 km in 2 hours. How far does it go in 5 hours?",
    "Write a short note that thanks a neighbour for watering the plants.",
    "What is the difference between a list and a tuple in Python?",
    "Name three uses of copper.",
    "Explain to a child what a bank does with the money that people save.",
    "How do I boil an egg?",
]
REWARDS = """
def even(completion_ids, **kwargs):
    return [sum(token % 2 for token in tokens) / len(tokens) for tokens in completion_ids]
"""


def options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=inputs.RANDOM if GPU else inputs.SMOLLM)
    parser.add_argument("--layers", type=int, default=8, help="of a random model; default: %(default)s")
    parser.add_argument("--turns", type=int, default=0, help="pairs of turns before each question")
    parser.add_argument("--method", choices=["lora", "full"], default="lora")
    parser.add_argument("--prompts", type=int, default=4, help="in a step; default: %(default)s")
    parser.add_argument("--completions", type=int, default=8, help="of each prompt; default: %(default)s")
    parser.add_argument("--tokens", type=int, default=128, help="in a completion; default: %(default)s")
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed, unless it is alone")
    parser.add_argument(
        "--against", nargs="+", metavar="SIDE", choices=SETTINGS, default=["trl"], help="%(choices)s"
    )
    parser.add_argument("--apart", action="store_true", help="one side at a time, to save memory")
    return parser.parse_args(arguments)


def prompts_of(chosen):
    """Each is a question, after earlier turns of its own."""
    tickets = cycle(map(json.loads, TICKETS.read_text().splitlines()))
    texts = cycle(question + " Well?" * again for again in range(8) for question in QUESTIONS)
    for text in islice(texts, chosen.prompts * chosen.steps):
        earlier = [
            ticket[key] for ticket in islice(tickets, chosen.turns) for key in ("prompt", "completion")
        ]
        roles = cycle(("user", "assistant"))
        yield [{"role": next(roles), "content": content} for content in (*earlier, text)]


def recipe_of(chosen, folder):
    rows = [{"prompt": prompt} for prompt in prompts_of(chosen)]
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "rewards.py").write_text(REWARDS)
    train = {
        "max_steps": chosen.steps,
        "global_batch_size": chosen.prompts,
        "max_length": 1024,
        "shuffle": False,
    }
    train |= {"schedule": "constant", "warmup_ratio": 0, "precision": "bf16" if has_fast_bf16() else "fp32"}
    return Recipe(
        model=inputs.model_folder(chosen.model, chosen.layers, folder),
        task="grpo",
        method=chosen.method,
        rewards=[f"{folder}/rewards.py:even"],
        data={"train": str(folder / "rows.jsonl")},
        train=train,
        trl={"num_generations": chosen.completions, "max_completion_length": chosen.tokens},
    )


class Clock:
    """Times one side's steps. It sends each step's figures to the benchmark, and waits for its next turn."""

    def __init__(self, connection):
        self.connection = connection

    def now(self):
        if GPU:
            torch.cuda.synchronize()
        return time.monotonic(), time.process_time()

    def since(self, began, prefix=""):
        seconds, cpu = self.now()
        return {f"{prefix}seconds": seconds - began[0], f"{prefix}cpu": cpu - began[1]}

    def begin(self):
        self.connection.send(None)
        self.connection.recv()
        self.sampling, self.began = Counter(), self.now()

    def end(self, logs):
        if "loss" in logs:
            figures = {**self.since(self.began), **self.sampling, "peak": peak_memory()}
            self.connection.send(figures | {"length": float(logs["completions/mean_length"])})

    def time_sampling(self, owner, name):
        sample = getattr(owner, name)

        def timed(*arguments, **keywords):
            began, result = self.now(), sample(*arguments, **keywords)
            self.sampling.update(self.since(began, "sampling "))
            return result

        setattr(owner, name, timed)


def peak_memory():
    if GPU:
        return torch.cuda.max_memory_allocated()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def ours(_, recipe, folder, connection):
    from trainer.__main__ import main
    from trainer.tasks.grpo import Grpo
    from trainer.train.progress import ProgressLogger

    os.dup2(2, 1)  # or its summary would land in the table
    os.environ[variables.RECIPE] = recipe.model_dump_json()
    os.environ.update({variables.OUTPUT: str(folder / "run"), variables.SCRATCH: str(folder)})
    clock, begin, log = Clock(connection), ProgressLogger.begin_step, ProgressLogger.record
    clock.time_sampling(Grpo, "_sample")
    ProgressLogger.begin_step = lambda *given, **named: (clock.begin(), begin(*given, **named))[1]
    ProgressLogger.record = lambda progress, logs: (clock.end(logs), log(progress, logs))[1]
    sys.exit(main())


def stock(side, recipe, folder, connection):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from trainer.inference.scoring.user_functions import load_rewards

    settings, clock = dict(SETTINGS[side]), Clock(connection)
    share = recipe.train.global_batch_size * recipe.trl["num_generations"]
    rows, bf16 = min(settings.pop("rows") or share, share), recipe.train.precision == "bf16"
    lora = recipe.method == "lora"
    model = AutoModelForCausalLM.from_pretrained(
        recipe.model,
        dtype=torch.bfloat16 if bf16 and lora else torch.float32,  # trained weights are fp32, as ours are
        attn_implementation=settings.pop("attention"),
    )
    config = GRPOConfig(
        str(folder),
        use_cpu=not GPU,
        bf16=bf16,
        max_steps=recipe.train.max_steps,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=share // rows,
        shuffle_dataset=False,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **recipe.trl,
        **settings,
    )

    class Timed(TrainerCallback):
        def on_step_begin(self, *_, **__):
            clock.begin()

        def on_log(self, *_, logs, **__):
            clock.end(logs)

    adapter = LoraConfig(
        task_type="CAUSAL_LM", r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules="all-linear"
    )
    clock.time_sampling(GRPOTrainer, "_generate_single_turn")
    trainer = GRPOTrainer(
        model,
        load_rewards(recipe.rewards),
        config,
        Dataset.from_list(list(map(json.loads, (folder.parent / "rows.jsonl").read_text().splitlines()))),
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        peft_config=adapter if lora else None,
        callbacks=[Timed()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def take_turns(names, recipe, folder):
    """Returns each side's steps. A side that fails is left out."""
    context, sides, steps = multiprocessing.get_context("spawn"), {}, {name: [] for name in names}
    for name in names:
        (folder / name).mkdir()
        near, far = context.Pipe()
        target = stock if name in SETTINGS else ours
        sides[name] = near, context.Process(target=target, args=(name, recipe, folder / name, far))
        # Ours would set these itself, but here torch is imported first.
        with far, patch.dict(os.environ, {key: str(value) for key, value in ALLOCATOR.items()}):
            sides[name][1].start()
    for step in range(recipe.train.max_steps + 1):
        for name in list(steps):
            connection, process = sides[name]
            try:
                if step:
                    connection.send(None)
                    steps[name].append(connection.recv())
                    print(f"{name}, step {step}: {steps[name][-1]}", file=sys.stderr)
                if step < recipe.train.max_steps:
                    connection.recv()  # it is about to begin the next
                else:
                    process.join()
            except EOFError:
                print(f"{name} failed", file=sys.stderr)
                del steps[name]
    return {name: each[1:] or each for name, each in steps.items()}


def show_heading(chosen, recipe):
    device = torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} CPU thread(s)"
    model = chosen.model + (f" with {chosen.layers} layers" if chosen.model in inputs.RANDOM_MODELS else "")
    print(
        f"\nGRPO, {model}, {chosen.method}, {recipe.train.precision}, on {device}: {chosen.prompts} prompts, "
        f"{chosen.completions} completions of up to {chosen.tokens} tokens\n\n"
        "| Side | Seconds a step | Of them sampling | CPU seconds | Of them sampling | Tokens a completion "
        "| Peak, GiB | Our lead (least to most) | In CPU seconds |\n|---|--:|--:|--:|--:|--:|--:|---|--:|",
        flush=True,
    )


def show(runs, ours):
    for name, steps in runs.items():
        pairs = list(zip(steps, ours, strict=True))
        leads, cpu_leads = ([step[key] / own[key] for step, own in pairs] for key in ("seconds", "cpu"))
        times = " | ".join(
            f"{median(step[key] for step in steps):.2f}"
            for key in ("seconds", "sampling seconds", "cpu", "sampling cpu")
        )
        print(
            f"| {name} | {times} | {mean(step['length'] for step in steps):.0f} "
            f"| {max(step['peak'] for step in steps) / 2**30:.2f} "
            f"| {median(leads):.2f} ({min(leads):.2f} to {max(leads):.2f}) | {median(cpu_leads):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    chosen, runs = options(), {}
    names = ["tunestack", *chosen.against]
    with tempfile.TemporaryDirectory() as folder:
        recipe = recipe_of(chosen, Path(folder))
        show_heading(chosen, recipe)
        for together in [[name] for name in names] if chosen.apart else [names]:
            runs |= (finished := take_turns(together, recipe, Path(folder)))
            if "tunestack" not in runs:
                break
            show(finished, runs["tunestack"])
    sys.exit(len(runs) < len(names))
