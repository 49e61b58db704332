"""Turns a run of `task: reward` into one of GRPO's reward functions."""

from pathlib import Path
from typing import Any

import torch

from trainer.card.card import settings_of
from trainer.chat import TemplateRefusal
from trainer.datasets.messages import Message
from trainer.datasets.rows import BrokenRow
from trainer.datasets.schemas import Example
from trainer.datasets.turns import turn
from trainer.distributed import out_of_memory, ranks
from trainer.distributed.batches import split_padded
from trainer.errors import BadInput, Problem
from trainer.internals.transformers import loading_whole
from trainer.model.origin import find_reward_model
from trainer.model.trained import load_to_generate, saved_tokenizer
from trainer.runs.folder import RunFolder
from trainer.spec import Recipe
from trainer.tokenize.encoding import Encoder

BATCH_TOKENS = 4096


class RewardModel:
    """A trained reward model, as a reward function of GRPO. Each rank holds all of it."""

    def __init__(self, location: str, recipe: Recipe, precision: str) -> None:
        self.location, self.__name__ = location, location.split("/")[2]  # by which TRL logs its mean
        origin = find_reward_model(location, recipe.trust_remote_code)
        method = settings_of(RunFolder(Path(origin.source.path).parent).description()).method
        self.tokenizer = saved_tokenizer(origin, recipe.trust_remote_code)
        with loading_whole():
            self.model = load_to_generate(origin, recipe.model_copy(update={"method": method}), precision)
        config = self.model.eval().config.get_text_config()
        config.pad_token_id = self.tokenizer.pad_token_id
        self.positions = getattr(config, "max_position_embeddings", None) or 2**24
        self.encoder = Encoder(self.tokenizer, "reward", self.positions)

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = list(map(self._tokens, prompts, completions))
        rewards: dict[int, float] = {}

        def capacity(length: int) -> int:
            return out_of_memory.lowered(BATCH_TOKENS // length)

        for batch in split_padded(range(len(texts)), lambda row: len(texts[row]), capacity, 0, 1):
            ids = {"input_ids": [texts[row] for row in batch.rows]}
            inputs = self.tokenizer.pad(ids, padding_side="right", return_tensors="pt").to(ranks.device())
            with torch.no_grad():
                logits = self.model(**inputs, use_cache=False).logits
            rewards |= zip(batch.rows, logits[:, 0].tolist(), strict=True)
        return [rewards[row] for row in range(len(texts))]

    def _tokens(self, prompt: str | list[Message], completion: str | list[Message]) -> list[int]:
        """Writes them as the reward model's own rows were, with its template and its tokens."""
        if isinstance(completion, str):
            example = Example(
                [turn("user", str(prompt))], [turn("assistant", completion)], template="optional"
            )
        else:
            answer = [turn("assistant", each["content"]) for each in completion]
            example = Example(list(prompt), answer)  # type: ignore[arg-type]
        try:
            asked, answered = self.encoder.prompt_and_answers(example, [example.answer])
        except (BrokenRow, TemplateRefusal) as error:
            message = f"{self.location} can't read this run's prompts ({error}); train it on rows like them"
            raise BadInput(Problem(message, "rewards")) from None
        return (asked + answered)[-self.positions :]
