"""Has a model answer prompts, in batches that are sized by memory and spread over the ranks."""

import copy
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import GenerationConfig

from trainer.distributed import out_of_memory, ranks
from trainer.distributed.batches import split_padded
from trainer.inference.decoders import Decoder, GenerateDecoder, Prompt, SamplerDecoder
from trainer.inference.sampling.sampler import Sampler
from trainer.model.origin import learnt_positions
from trainer.model.plan import ExecutionPlan, device_memory, shape_in_pod
from trainer.sizing.layout import why_plain
from trainer.sizing.lengths import UNLIMITED
from trainer.sizing.memory import CUDA_ON_DEVICE, LIBRARIES, USABLE_SHARE, SamplingSize
from trainer.spec import Settings
from trainer.tokenize.image_encoder import ImageEncoder

SHORT_PROMPT = 256  # tokens
FEWEST_TO_PREPACK = 8  # prompts; fewer don't repay a copy of the weights


@dataclass(frozen=True)
class AnsweringPlan:
    """The decoder, precision and memory with which a model answers on the devices at hand."""

    size: SamplingSize
    dtype: torch.dtype
    fast: bool
    """Whether the model may take the fast path, which our sampler needs."""
    eager: bool = False
    synced: bool = False
    """Whether the weights stay sharded, so that each forward pass needs all ranks."""

    @classmethod
    def in_training(cls, plan: ExecutionPlan) -> Self:
        assert plan.sampling
        synced = plan.layout.shards_weights and not plan.gather_to_generate
        attention = plan.packed_attention
        return cls(plan.sampling, plan.dtype, bool(attention), attention == "eager", synced)

    @classmethod
    def of_loaded(cls, model: Any, settings: Settings) -> Self:
        """Plans for a model that has the device to itself. As in training, it takes half of what is spare."""
        config = copy.deepcopy(model.config)  # Sizing may build a model from it, which changes it.
        shape, weights = shape_in_pod(config, settings.trust_remote_code), model.get_memory_footprint()
        runtime = CUDA_ON_DEVICE if ranks.on_gpu() else LIBRARIES
        spare = int(device_memory() * USABLE_SHARE) - runtime - weights
        has_onednn = not ranks.on_gpu() and torch.backends.mkldnn.is_available()
        if prepacks := has_onednn and model.dtype == torch.float32 and spare >= weights:
            spare -= weights
        size = SamplingSize(shape, model.dtype.itemsize, max(0, spare) // 2, prepacks)
        fast = not why_plain(settings, shape.family)
        return cls(size, model.dtype, fast, eager=settings.compute.attention == "eager")


class Answerer:
    """A model that answers prompts: with our sampler, or with `generate` where that can't."""

    def __init__(
        self, model: Any, tokenizer: Any, plan: AnsweringPlan, image_encoder: ImageEncoder | None = None
    ) -> None:
        self.model, self._tokenizer, self._plan = model.eval(), tokenizer, plan
        self.image_encoder = image_encoder
        self.temperature = 0.0
        """Above 0, answers are drawn from the whole distribution, and not chosen greedily."""
        self.stops: list[int] = model.generation_config.eos_token_id
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or UNLIMITED
        self._positions = learnt_positions(model.config) or UNLIMITED
        self._most_tokens = UNLIMITED
        """In a batch on this rank, once memory has run out."""

    def answer(
        self,
        prompts: Sequence[Prompt],
        new_tokens: int,
        stoppable: bool = True,
        progress: Callable[[int], None] = lambda _: None,
    ) -> list[list[int]]:
        """Returns each answer's tokens, which end in one of `stops` unless it ran out of room.

        Every rank must call this with the same prompts, and gets all answers. If `stoppable`, a signal to any
        rank raises `Interrupted` on all. `progress` is told how many prompts are answered.
        """
        if not prompts:
            return []
        decoder, answers = self._decoder(prompts, new_tokens, stoppable), dict[int, list[int]]()
        rows, world_size = range(len(prompts)), ranks.world_size()
        capacity = self._capacity(decoder, prompts, new_tokens)
        stop_if_asked = ranks.stop_if_asked if stoppable else lambda: None
        stop_if_asked()
        with decoder.ready():
            for batch in split_padded(
                rows, lambda n: len(prompts[n].ids), capacity, ranks.rank(), world_size
            ):
                if self._plan.synced or not batch.filler:
                    found = list(self._decode(decoder, [prompts[row] for row in batch.rows], new_tokens))
                    answers.update({} if batch.filler else zip(batch.rows, found, strict=True))
                stop_if_asked()
                progress(min(len(prompts), len(answers) * world_size))
        answers = {row: answer for each in ranks.gather(answers) for row, answer in each.items()}
        return [answers[row] for row in rows]

    def _decoder(self, prompts: Sequence[Prompt], new_tokens: int, stoppable: bool) -> Decoder:
        plan = self._plan
        drawn = {"temperature": self.temperature, "top_k": 0, "top_p": 1.0} if self.temperature else {}
        config = GenerationConfig(
            do_sample=bool(drawn),
            **drawn,
            repetition_penalty=1.0,
            max_new_tokens=new_tokens,
            use_cache=True,
            disable_compile=True,
            eos_token_id=self.stops,
            pad_token_id=self._tokenizer.pad_token_id,
        )
        if plan.fast and not plan.synced and not any(prompt.images for prompt in prompts):
            prepack = plan.size.prepacks and len(prompts) >= FEWEST_TO_PREPACK
            sampler = Sampler(self.model, config, self.stops, plan.dtype, plan.eager, prepack)
            if not sampler.why_not(max(len(prompt.ids) for prompt in prompts)):
                return SamplerDecoder(sampler, stoppable)
        return GenerateDecoder(self.model, self._tokenizer, config, plan.synced, self.image_encoder)

    def _capacity(self, decoder: Decoder, prompts: Sequence[Prompt], new_tokens: int) -> Callable[[int], int]:
        """Returns the rule for how many prompts of a length a rank takes, which is the same on all."""
        lengths, own = sorted(len(prompt.ids) for prompt in prompts), isinstance(decoder, SamplerDecoder)
        most = min(decoder.most_rows, len(prompts) // ranks.world_size())  # so that a halving has an effect

        def capacity(length: int) -> int:
            if length + new_tokens > self._positions:  # Its answer ends with them, and mustn't end others'.
                return 1
            rows = min(most, self._plan.size.rows(length + new_tokens, own))
            if length > SHORT_PROMPT:  # A long prompt would have many short ones padded to its length.
                alike = bisect_right(lengths, length) - bisect_right(lengths, length // 2)
                rows = min(rows, alike // ranks.world_size())
            return out_of_memory.lowered_answers(rows)

        return capacity

    def _decode(self, decoder: Decoder, prompts: list[Prompt], new_tokens: int) -> Iterator[list[int]]:
        """Answers a batch, the longest prompt first. If memory runs out, it goes on with half as many."""
        while prompts:
            longest = len(prompts[0].ids)
            tokens = min(new_tokens, self._positions - longest)
            part = prompts[: max(1, self._most_tokens // (longest + tokens))]
            try:
                with out_of_memory.answering(len(part)):
                    yield from decoder.decode(part, tokens)
                prompts = prompts[len(part) :]
            except out_of_memory.TooManyPrompts as error:
                if self._plan.synced:  # The others are in the middle of a collective.
                    raise
                self._most_tokens = len(part) // 2 * (longest + tokens)
                print(f"warning: {error}; going on with half as many", file=sys.stderr)
