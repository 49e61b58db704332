"""Overrides and calls TRL's private methods. Each class goes before TRL's trainer in a task's bases."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from trainer.internals.transformers import to_device

if TYPE_CHECKING:
    from trl import SFTTrainer as TrlTrainer  # untyped, like each task's real base
else:
    TrlTrainer = object

__all__ = ["GivenKl", "Pretokenized", "PromptTurns", "SampledByCaller", "TrlTrainer"]
Row = dict[str, Any]


class PromptTurns(list[Row]):
    """A prompt's turns with its row's arguments for the chat template, for which TRL has no place."""

    options: Row


class Pretokenized:
    """A mixin that has a TRL trainer take its rows as they are, already tokenized."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


def pending_metrics(trainer: Any) -> Any:
    """Returns by name the lists whose means TRL logs next. Each micro-batch appends its figure."""
    return trainer._metrics["train" if trainer.model.training else "eval"]


class GivenKl:
    """A mixin that has KTO take its KL term from a batch's `kl`, and not estimate it from that batch."""

    def _compute_kl_logps(self, _model: Any, batch: Row) -> Any:
        """TRL asks for the model's figure and then for the reference's, and takes their difference."""
        return batch.pop("kl", 0.0)


class SampledByCaller(TrlTrainer):  # type: ignore[misc]
    """A mixin that lets a GRPO task sample when it chooses to, and not as TRL prepares a batch."""

    def prompt_ids(self, prompt: Any) -> Any:
        return self._tokenize_prompts([prompt])[0][0]

    def sample_and_score(self, rows: list[Row]) -> tuple[Row, Any]:
        """Returns this rank's scored completions, and the rewards of all ranks' by reward function."""
        return self._generate_and_score_completions(rows), self._rewards

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        if not any(isinstance(prompt, PromptTurns) for prompt in prompts):
            return super()._tokenize_prompts(prompts)
        common: Row = self.chat_template_kwargs  # type: ignore[has-type]
        tokens = []
        try:
            for prompt in prompts:
                self.chat_template_kwargs = common | getattr(prompt, "options", {})
                tokens += super()._tokenize_prompts([prompt])[0]
        finally:
            self.chat_template_kwargs = common
        return tokens, None, {}

    def around_generate(self) -> AbstractContextManager[None]:
        """Returns the context in which TRL's own sampler runs."""
        raise NotImplementedError

    def _generate_single_turn(self, *arguments: Any, **named: Any) -> Any:
        with self.around_generate():
            return super()._generate_single_turn(*arguments, **named)

    def as_message(self, prompt: Any, completion: Row, ids: list[int], row: Row) -> Row:
        """Returns the turn that the reward functions get, of the one that TRL decoded from `ids`."""
        raise NotImplementedError

    def _calculate_rewards(self, rows: list[Row], prompts: Any, completions: Any, ids: Any) -> Any:
        if not isinstance(prompts[0], str):
            each = zip(prompts, completions, ids, rows, strict=True)
            completions = [[self.as_message(prompt, turn, own, row)] for prompt, (turn,), own, row in each]
        self._rewards = super()._calculate_rewards(rows, prompts, completions, ids)
        return self._rewards

    def _prepare_inputs(self, inputs: Row) -> Any:
        return to_device(self, inputs)


def chunked_scores(hidden: Any, weight: Any, targets: Any, cap: float) -> Any:
    """Has TRL's kernel give each target's log-probability, the entropy, and whether it is the likeliest."""
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE, _ChunkedLogProbFunction

    options = 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, cap or None, 1.0, ("log_probs", "entropy", "is_top1")
    log_probs, entropy, _, _, is_top, _ = _ChunkedLogProbFunction.apply(
        hidden, weight, None, targets, *options, None, None
    )
    return log_probs, entropy, is_top


def stop_using_triton() -> None:
    """TRL's fused head then takes PyTorch's operations, as it does on a CPU."""
    from trl.kernels import chunked_logprob

    chunked_logprob._TRITON_AVAILABLE = False
