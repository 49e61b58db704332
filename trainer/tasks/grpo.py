"""Trains by group relative policy optimisation, sampling a group of completions for each prompt."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from trl import GRPOConfig, GRPOTrainer

from trainer import variables
from trainer.chat.parser import ResponseParser
from trainer.datasets.kinds.prompt import TEMPLATE_ARGUMENTS
from trainer.distributed import out_of_memory, ranks
from trainer.distributed.batches import MicroBatchRows, split_padded
from trainer.errors import BadInput, Problem
from trainer.inference.sampling.sampler import Sampler
from trainer.inference.scoring.judge.client import JudgeClient
from trainer.inference.scoring.scores import MOST_UNREADABLE
from trainer.inference.scoring.user_functions import load_rewards
from trainer.internals.trl import PromptTurns, SampledByCaller, pending_metrics
from trainer.model.origin import StartingModel
from trainer.model.plan import ExecutionPlan
from trainer.runs.changes import UNREADABLE_REWARDS
from trainer.spec import Recipe
from trainer.spec.judge import JUDGE
from trainer.spec.tasks import COMPLETION_TOKENS, GROUP_SIZE
from trainer.tasks.base import MicroBatch, Row, Task
from trainer.tasks.judge_reward import JudgeReward
from trainer.tasks.reward_model import RewardModel
from trainer.tasks.state import TrainingState

MEANS_OVER_TOKENS = {"bnpo", "cispo", "dapo", "vespo"}  # the other losses are means over completions


def _prompt_of(row: Row) -> Any:
    if not row.get(TEMPLATE_ARGUMENTS):
        return row["prompt"]
    prompt = PromptTurns(row["prompt"])
    prompt.options = row[TEMPLATE_ARGUMENTS]
    return prompt


def _judge(recipe: Recipe) -> JudgeReward:
    assert recipe.eval.judge
    judge = JudgeClient(recipe.eval.judge, Path(os.environ[variables.OUTPUT], JUDGE))
    return JudgeReward(judge, recipe.trl_arguments.get("num_generations", GROUP_SIZE))


class Grpo(Task, SampledByCaller, GRPOTrainer):  # type: ignore[misc]
    """The task of group relative policy optimisation (GRPO)."""

    judged_by = "reward"

    def __init__(self, run: TrainingState, **trl: Any) -> None:
        gathers = run.recipe.trl_arguments.get("ds3_gather_for_generation", run.plan.gather_to_generate)
        trl["args"].ds3_gather_for_generation = gathers
        if run.plan.layout.gathers_by_layer:  # or the reference would be in fp32, like the trained shards
            trl["args"].model_init_kwargs["dtype"] = run.plan.dtype
        super().__init__(run, **trl)
        plan = self.plan = replace(run.plan, gather_to_generate=gathers or run.plan.gather_to_generate)
        model, eager = self.accelerator.unwrap_model(self.model), plan.packed_attention == "eager"
        prepack = bool(plan.sampling and plan.sampling.prepacks)
        sampler = Sampler(model, self.generation_config, self.eos_token_ids, plan.dtype, eager, prepack)
        if reason := self._why_trl_samples(sampler, gathers):
            ranks.say(f"sampling with TRL's sampler, which is slower: {reason}")
        self.sampler = None if reason else sampler
        self.drawn: Iterator[tuple[list[int], list[int]]] = iter(())
        """The step's prompts and completions that TRL hasn't scored yet."""
        self.rollout_func = None if reason else self._hand_over
        self.parser = ResponseParser(self.processing_class)

    def _why_trl_samples(self, sampler: Sampler, gathers: bool) -> str | None:
        if not self.plan.packed_attention:
            return "ours needs the fast path"
        if self.plan.layout.shards_weights and not gathers:
            return "ours needs room for the whole model on each device (trl.ds3_gather_for_generation)"
        return sampler.why_not(self.plan.longest)

    @classmethod
    def config(cls, recipe: Recipe, origin: StartingModel, arguments: dict[str, Any]) -> Any:
        if origin.adapter and recipe.method == "full" and arguments.get("beta"):
            message = (
                "TRL loads the reference by name, which can't be an adapter's; `tunestack merge` it first"
            )
            raise BadInput(Problem(message, "trl.beta"))
        arguments = {"num_generations": GROUP_SIZE, "max_completion_length": COMPLETION_TOKENS, **arguments}
        return GRPOConfig(
            **arguments,
            per_device_train_batch_size=arguments["num_generations"],
            model_init_kwargs={"revision": origin.base.revision, "use_kernels": False},  # the reference's
            trust_remote_code=recipe.trust_remote_code,
        )

    @classmethod
    def further_arguments(cls, recipe: Recipe, plan: ExecutionPlan, origin: StartingModel) -> dict[str, Any]:
        load_model = partial(RewardModel, recipe=recipe, precision=plan.precision)
        others = iter(load_rewards([each for each in recipe.rewards if each != JUDGE], load_model))
        return {
            "reward_funcs": [_judge(recipe) if each == JUDGE else next(others) for each in recipe.rewards]
        }

    def length(self, row: Row) -> int:
        return len(self.prompt_ids(_prompt_of(row)))

    def around_generate(self) -> AbstractContextManager[None]:
        return self.strategy.generating(self.model, self.args.ds3_gather_for_generation)

    def as_message(self, prompt: Any, completion: Row, ids: list[int], row: Row) -> Row:
        stopped = bool(ids) and ids[-1] in self.eos_token_ids
        like = self.parser.reference(str(row.get("reference") or ""))
        answer = self.parser.parse(self.prompt_ids(prompt), ids[:-1] if stopped else ids, stopped, like=like)
        return completion | answer.completion(completion["content"])

    @property
    def rows_per_rank(self) -> int:
        return super().rows_per_rank * int(self.num_generations)

    def micro_batches(self, rows: list[Row]) -> list[MicroBatch]:
        """A group stays on one rank, where it is sampled, and TRL scores it and compares its rewards."""
        group = self.num_generations

        def prompts(length: int) -> int:
            return max(1, self._sampled_at_once(length + self.max_completion_length) // group)

        rounds = list(split_padded(rows, self.length, prompts, ranks.rank(), ranks.world_size()))
        self._sample([row for own in rounds for row in own.rows])
        batches = []
        for own in rounds:
            ranks.stop_if_asked()
            with out_of_memory.holding(len(own.rows)):
                scored, rewards = self.sample_and_score(
                    [row | {"prompt": _prompt_of(row)} for row in own.rows for _ in range(group)]
                )
            del scored["num_items_in_batch"]
            self._count_rewards(own, rewards)
            width = scored["prompt_ids"].shape[1] + scored["completion_ids"].shape[1]
            size = self.capacity(max(ranks.gather(width)))
            for start in range(0, len(own.rows) * group, size):
                inputs = {name: values[start : start + size] for name, values in scored.items()}
                batches.append(self._weigh(inputs, own.filler))
        return batches

    def _sampled_at_once(self, length: int) -> int:
        assert self.plan.sampling
        rows = self.plan.sampling.rows(length, own=bool(self.sampler))
        return out_of_memory.lowered(min(rows, self.rows_per_rank))

    def _sample(self, rows: list[Row]) -> None:
        """Samples the groups of all rows, so that sharded weights are gathered once."""
        if self.sampler:
            prompts = [
                ids for row in rows for ids in [self.prompt_ids(_prompt_of(row))] * self.num_generations
            ]
            with self.generating():
                self.drawn = zip(prompts, self.sampler.sample(prompts, self._sampled_at_once), strict=True)

    def _hand_over(self, prompts: list[Any], _: object) -> dict[str, Any]:
        prompt_ids, completion_ids = map(list, zip(*islice(self.drawn, len(prompts)), strict=True))
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    def _count_rewards(self, own: MicroBatchRows[Row], rewards: torch.Tensor) -> None:
        """Has TRL log the mean over the real completions, without the filler."""
        real = int(ranks.total(not own.filler)) * len(own.rows) * self.num_generations
        rewards = rewards[:real].cpu()
        if JUDGE in self.recipe.rewards:  # A group without any verdict has no total, and not a lower one.
            unjudged = rewards[:, [self.recipe.rewards.index(JUDGE)]].isnan()
            rewards = rewards.masked_fill(unjudged, torch.nan)
        totals = (rewards * self.reward_weights).nansum(dim=1)[~rewards.isnan().all(dim=1)]
        pending_metrics(self)["reward"][-1:] = totals.tolist()  # in place of the mean that TRL has appended
        if self.tally and not own.filler:
            groups = rewards.view(-1, len(own.rows), self.num_generations, rewards.shape[1])[ranks.rank()]
            for row, group in zip(own.rows, groups, strict=True):
                rewarded = group[~group.isnan().all(dim=1)]
                self.tally.add(row, (rewarded * self.reward_weights).nansum().item(), len(rewarded))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """A held-out reward that lacks too many verdicts chooses no step, and ranks no run."""
        metrics = pending_metrics(self)
        if not self.model.training and fmean(metrics.get(UNREADABLE_REWARDS) or [0]) > MOST_UNREADABLE:
            metrics.pop("reward", None)
        super().log(logs, start_time)

    def _weigh(self, inputs: dict[str, torch.Tensor], filler: bool) -> MicroBatch:
        rows, sampled = len(inputs["completion_mask"]), inputs["completion_mask"].sum()
        units = int(sampled) if self.loss_type in MEANS_OVER_TOKENS else rows
        tokens = int(sampled + inputs["prompt_mask"].sum())
        inputs["num_items_in_batch"] = sampled * ranks.world_size()  # which makes TRL's loss a plain mean
        return MicroBatch(inputs, rows, 0, 0) if filler else MicroBatch(inputs, rows, units, tokens)
