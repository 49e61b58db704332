"""Defines the recipe, which is everything that the trainer is told about a run."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import JsonValue

from trainer.errors import Problem
from trainer.location import names_a_run
from trainer.runs.ranking import LOSS, REWARD
from trainer.spec import defaults
from trainer.spec import trl as trl_block
from trainer.spec.data import Columns, Data, PromptTemplate, Text
from trainer.spec.evaluation import Eval, score_name
from trainer.spec.generation import GENERATE, Generate, unused_keys
from trainer.spec.judge import JUDGE
from trainer.spec.section import Section
from trainer.spec.shardings import SHARDINGS
from trainer.spec.tasks import TASKS, TRACKING, TaskName, TaskSpec
from trainer.spec.training import Checkpoint, Execution, Images, Lora, Rewards, Tokens, Train

# These name Python files, which bring their neighbours.
CODE_KEYS = "script", "rewards", "eval.scores", "generate.score"


class Settings(Section):
    """The settings of training apart from its model and data, which a recipe and an experiment share."""

    task: TaskName = "sft"
    rewards: Rewards = ()
    """For grpo: the reward functions, each as `FILE.py:FUNCTION`, reward models, as `run://NAME`, and
    `judge`."""
    requirements: Text | None = None
    """A pip requirements file, installed in each pod before the script, rewards or scores are loaded."""
    method: Literal["lora", "qlora", "full"] = "lora"
    trust_remote_code: bool = False
    """Run the Python code that comes with the model. Only for models whose authors you trust."""
    special_tokens: Tokens = ()
    """Texts that each become one token. Their rows in the embeddings and the output layer are trained."""
    lora: Lora = Lora()
    images: Images = Images()
    train: Train = Train()
    eval: Eval = Eval()
    generate: Generate = Generate()
    checkpoint: Checkpoint = Checkpoint()
    compute: Execution = Execution()
    trl: dict[str, JsonValue] = {}  # noqa: RUF012 (pydantic copies it)
    """Further arguments of TRL's config for the task."""

    @property
    def generates(self) -> bool:
        """Whether the run answers prompts, and trains nothing."""
        return self.task == GENERATE

    @property
    def task_spec(self) -> TaskSpec:
        """Prompts to answer are read, and a model to answer them is loaded, as for SFT."""
        return TASKS["sft" if self.generates else self.task]

    @property
    def named_functions(self) -> tuple[str, ...]:
        """All its scores and rewards."""
        return *self.eval.all_scores, *self.rewards, *filter(None, [self.generate.score])

    @property
    def learning_rate(self) -> float:
        """The stated one, or else the one for rows that haven't been read."""
        return self.train.learning_rate or defaults.choose(self, None, None)["learning_rate"]

    def with_train(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy in which these keys of `train` are set."""
        return self.model_copy(update={"train": Train.model_validate({**self.train.model_dump(), **values})})

    @property
    def stopping_criterion(self) -> str:
        """What `eval.best` and `eval.patience` go by: `loss`, `reward` or a score's name."""
        return score_name(self.eval.best or (REWARD if self.task_spec.samples else LOSS))

    @property
    def ranking_criterion(self) -> str:
        """What a sweep is ranked by: `eval.best`, the first score, or else the held-out loss or reward."""
        by_score = self.eval.scores and not self.eval.best
        return score_name(self.eval.scores[0]) if by_score else self.stopping_criterion

    @property
    def trains_token_rows(self) -> bool:
        """Whether an adapter holds single rows of the embeddings, which rules out sharded weights."""
        return bool(self.special_tokens) and self.method != "full" and not all(self.lora.saves_tables)

    @property
    def reward_models(self) -> list[str]:
        return list(filter(names_a_run, self.rewards))

    @property
    def asks_judge(self) -> bool:
        return JUDGE in self.named_functions

    @property
    def has_reference(self) -> bool:
        """Whether a frozen model scores every row too, as it does for GRPO with a KL penalty."""
        return self.task_spec.has_reference or bool(self.trl.get("beta"))

    @property
    def estimates_kl(self) -> bool:
        """Whether each prompt is also scored with another row's answer, as KTO's own loss needs."""
        loss = self.task_spec.kl_loss
        return loss is not None and self.trl.get("loss_type", loss) == loss

    @property
    def trl_arguments(self) -> dict[str, Any]:
        """The `trl` block in TRL's own types. The settings must be free of problems."""
        return {name: trl_block.typed(self.task, name, value) for name, value in self.trl.items()}


class Recipe(Settings):
    """Everything that the trainer is told about a run: the model, the data and the settings."""

    model: str
    data: Data

    def locations(self) -> Iterator[tuple[str, str]]:
        """Yields each key that names a file, a folder or a model, with the location as the user wrote it."""
        yield "model", self.model
        yield from ((f"data.{key}", location) for key, location in self.data.locations())
        rewards = (reward for reward in self.rewards if reward != JUDGE)
        yield from (("rewards", r if names_a_run(r) else r.rpartition(":")[0]) for r in rewards)
        yield from ((f"eval.{key}", location) for key, location in self.eval.locations())
        if file := (self.generate.score or "").rpartition(":")[0]:
            yield "generate.score", file
        if self.requirements:
            yield "requirements", self.requirements

    def result_keys(self) -> dict[str, Any]:
        """Returns the keys that decide the result, less those at their default. They make the run's id."""
        keys = self.model_dump(
            mode="json",
            exclude_defaults=True,
            exclude={
                **dict.fromkeys(("checkpoint", "compute", "eval", "trust_remote_code"), True),
                "trl": set(TRACKING),
            },
        )
        keys["eval"] = self.eval.result_keys()
        if self.eval.judge and JUDGE in self.rewards:
            keys["rewards"] = [self.eval.judge.identity if each == JUDGE else each for each in self.rewards]
        if self.eval.judge and self.generate.score == JUDGE:
            keys[GENERATE]["score"] = self.eval.judge.identity
        if self.train.max_steps:
            keys["train"].pop("epochs", None)
        return {key: value for key, value in keys.items() if value != {}}

    def problems(self) -> Iterator[Problem]:
        """Yields a problem for keys that are valid alone, but not together."""
        yield from self._judge_problems()
        yield from self._generation_problems() if self.generates else self._training_problems()

    def _generation_problems(self) -> Iterator[Problem]:
        stated = self.model_dump(exclude_defaults=True)
        yield from unused_keys({key: value for key, value in stated.items() if value != {}})
        if self.method == "full":
            yield Problem(f"only qlora has an effect with task: {GENERATE}; remove it", "method")
        if self.train.seed and not self.generate.sampling_temperature:
            yield Problem("has no effect on greedy answers; remove it", "train.seed")
        places = PromptTemplate.parse(self.data.prompt).columns if self.data.prompt else ()
        for name in {"history", "chat_template_kwargs"} & {each.lower() for each in places}:
            yield Problem(
                f"the data set that the run writes needs the name '{name}'; rename that column", "data.prompt"
            )
        if self.data.columns.images:
            yield Problem("only `tunestack predict` answers images; remove it", "data.columns.images")

    def _training_problems(self) -> Iterator[Problem]:
        for key, stated in (("data.prompts", self.data.prompts), (GENERATE, self.generate != Generate())):
            if stated:
                yield Problem(f"has an effect only with task: {GENERATE}; set that, or remove it", key)
        if self.method == "full" and self.lora != Lora():
            yield Problem("has no effect with method: full; remove one of them", "lora")
        yield from self.eval.problems(self.task, bool(self.data.eval or self.data.eval_fraction))
        yield from self._row_problems()
        if self.estimates_kl and self.train.global_batch_size == 1:
            yield Problem(
                "must be at least 2, since KTO compares the rows of a step", "train.global_batch_size"
            )
        sharding = SHARDINGS.get(self.compute.sharding)
        if sharding and self.compute.offload and not sharding.shards_optimizer:
            yield Problem("needs sharding zero2, fsdp, zero3 or auto", "compute.offload")
        if sharding and self.method == "qlora" and sharding.gathers_by_module:
            message = f"{self.compute.sharding} can't shard 4-bit weights; use fsdp, or method: lora"
            yield Problem(message, "compute.sharding")
        elif sharding and self.trains_token_rows and sharding.gathers_by_module:
            message = (
                f"{self.compute.sharding} can't train single rows for special_tokens; use fsdp, "
                "or set lora.modules_to_save: [embed_tokens, lm_head]"
            )
            yield Problem(message, "compute.sharding")
        if self.task_spec.samples and not self.rewards:
            yield Problem(
                f"task: {self.task} needs reward functions, such as [rewards.py:correct]", "rewards"
            )
        if not self.task_spec.samples and self.rewards:
            yield Problem(f"has no effect with task: {self.task}; set task: grpo, or remove it", "rewards")
        wrong_arguments = list(trl_block.problems(self.task, self.trl))
        yield from wrong_arguments or self._trl_problems()

    def _row_problems(self) -> Iterator[Problem]:
        kind, data = self.task_spec.kind, self.data
        no_effect = f"has no effect with task: {self.task}; remove it"
        mappings = [data.columns_of(source) for source in (*data.sources("train"), *data.sources("eval"))]
        named = {part for each in (data.columns, *mappings) for part, name in each if name}
        for location, key in data.generated.items():
            if not kind.trains_each_turn:
                yield Problem(f"only task: sft trains on the answers of {location}; name a file", key)
        only_generated = {location for _, location in data.row_locations()} == data.generated.keys()
        if data.generated and only_generated and data.columns != Columns():
            yield Problem("has no effect on the answers of a run; remove it", "data.columns")
        if data.train_on != "all" and not kind.trains_each_turn:
            yield Problem(no_effect, "data.train_on")
        if "label" in named and "label" not in kind.further_parts:
            yield Problem(no_effect, "data.columns.label")
        if self.images != Images() and "images" not in kind.further_parts:
            yield Problem(no_effect, "images")
        if "images" in named and "images" not in kind.further_parts:
            yield Problem("only task: sft trains on images; remove it", "data.columns.images")

    def _judge_problems(self) -> Iterator[Problem]:
        if self.asks_judge and not self.eval.judge:
            yield Problem("is required by `judge`; add its url, model and rubric", "eval.judge")
        if self.eval.judge and not self.asks_judge:
            yield Problem("has no effect unless `judge` is a score or a reward; add it there", "eval.judge")

    def _trl_problems(self) -> Iterator[Problem]:
        arguments = self.trl_arguments
        losses = []
        if "loss_weights" in self.task_spec.trl_arguments:
            losses = arguments.get("loss_type", ["sigmoid"])
        for name, weighed in ("reward_weights", self.rewards), ("loss_weights", losses):
            if name in arguments and len(arguments[name]) != len(weighed):
                yield Problem(f"needs one weight for each of {', '.join(weighed)}", f"trl.{name}")
        if "sft" in losses and self.compute.micro_batch_size != 1:
            message = "the sft loss is a mean over a micro-batch's tokens; set compute.micro_batch_size: 1"
            yield Problem(message, "trl.loss_type")
