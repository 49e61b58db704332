"""Estimates a run's memory under a layout, without torch."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from trainer.sizing.layout import Layout as Layout
from trainer.sizing.layout import choose_layout, suits_own_head, why_plain
from trainer.sizing.lengths import sampled_tokens
from trainer.sizing.model_shape import ModelShape
from trainer.sizing.parameters import adapted, copied_parameters, trained_parameters
from trainer.sizing.speed import USUAL_THROUGHPUT, Throughput
from trainer.sizing.states import gathered_bytes, states_of
from trainer.spec import Settings
from trainer.spec.tasks import GROUP_SIZE
from trainer.spec.training import USUAL_LENGTH

PROMPT_TOKENS = 2048  # our sampler reads prompts so many tokens at a time, or a longer one alone
BENCHMARK_BATCH = 32  # the most rows in a batch of lm-eval
LOGIT_BYTES = 32  # for each row and word of the vocabulary: top_p sorts them, in fp32


@dataclass(frozen=True)
class SamplingSize:
    """The memory model of generation, which says how many completions can be sampled at a time."""

    shape: ModelShape
    width: int
    """The bytes of one value."""
    room: int = 0
    """The bytes that sampling may take."""
    prepacks: bool = False
    """Whether it works on a copy of the weights, which isn't part of that room."""

    def need(self, rows: int, length: int, own: bool) -> int:
        """Returns the bytes for so many rows of `length` tokens, with our sampler or else with TRL's."""
        shape = self.shape
        read_at_once = min(rows * length, max(PROMPT_TOKENS, length)) if own else rows * length
        values = rows * length * shape.cached_values + read_at_once * shape.kept // 2
        return values * self.width + rows * shape.vocabulary * LOGIT_BYTES

    def rows(self, length: int, own: bool) -> int:
        """Returns how many rows of `length` tokens fit into the room: at least one."""
        sizes = range(1, self.room // (self.shape.vocabulary * LOGIT_BYTES) + 1)
        return max(1, bisect_right(sizes, self.room, key=lambda rows: self.need(rows, length, own)))


MIB = 2**20
USABLE_SHARE = 0.9  # the rest is left for fragmentation, and for the error of this arithmetic
CPU_PACKED_TOKENS = 2048  # in a micro-batch; beyond this a CPU gains nothing
CPU_PADDED_TOKENS = 384  # likewise on the plain path, where padding costs
GPU_TOKENS = 8192  # and beyond this a GPU gains little
HEAD_TOKENS = 256  # the fast path computes the logits for so many at a time
LOSS_TILE = 4096, 32768  # TRL computes the logits for so many tokens, and so much vocabulary, at a time
# These were set from measured CPU runs: see benchmarks/memory_forecast.py.
LIBRARIES = 650 * MIB  # a process that has run the trainer's code
CPU_TILE_COPIES = 10  # without Triton, each step of the loss makes one
HEAP_HOLES = 1.0  # what malloc holds on to between the activations, as a share of them
NATIVE_HOLES = 0.35  # likewise with the fast path's kernels, which make fewer temporary tensors
NATIVE_KEPT = 100 * MIB, 2 / 3  # they keep freed memory: so much, and this share of the gradients
HEAP_BLOCK = 32 * MIB  # malloc maps larger tensors one by one, and so leaves no holes
CUDA_ON_DEVICE = 768 * MIB  # the context, cuBLAS and NCCL
SAVED_AT_ONCE = 64 * MIB  # of a checkpoint, through host memory
CUDA_ON_HOST = 2048 * MIB


@dataclass(frozen=True)
class PeakMemory:
    """One rank's peak memory, in bytes."""

    parts: dict[str, int]
    """On its device."""
    host: int
    """Beside that; nothing, if the device is the CPU."""
    saving: int
    """Host memory in which the first rank gathers the trained weights, for the result."""

    @property
    def device(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Footprint:
    """The memory model of a run, which estimates a rank's peak under any layout."""

    settings: Settings
    shape: ModelShape
    ranks: int
    precision: str
    on_gpu: bool
    reward_parameters: int = 0
    """Of GRPO's reward models, which each rank holds whole."""
    longest: int | None = None
    """The tokens of the data's longest sequence, if they are known."""
    mean: float | None = None
    """Likewise those of an average row."""
    nodes: int = 1

    def choose_layout(self, memory: int, throughput: Throughput | None = None) -> Layout:
        """Returns the fastest layout that `compute` allows and that fits, or else the smallest."""
        return choose_layout(self, memory, throughput or USUAL_THROUGHPUT[self.on_gpu])

    def fits(self, layout: Layout, memory: int) -> bool:
        return self.need(layout).device <= memory * USABLE_SHARE

    def need(self, layout: Layout, longest: int | None = None) -> PeakMemory:
        """Estimates the peak with rows of `longest` tokens, or else of the longest that there may be."""
        tokens = self.tokens_at_once(layout, longest)
        length = self.row_tokens(longest) // self.settings.task_spec.sequences
        states = states_of(self, layout)
        parts = {"weights": states.weights, "gradients": states.gradients, "optimizer": states.optimizer}
        offloaded = states.offloaded
        if layout.offload_activations:
            offloaded += tokens * self.shape.layers * self._checkpointed(layout)
        parts["activations"] = max(self._activations(layout, tokens, length), self._sampling(length))
        parts["loss"] = 0 if self.settings.task_spec.is_reward_model else self._loss(layout, tokens)
        if tower := self.shape.tower:
            trained, recomputed = self.settings.images.train_tower, layout.gradient_checkpointing
            parts["vision tower"] = tower.activations(tokens, self.width, trained, recomputed)
        copied = copied_parameters(self.settings, self.shape, layout.recomputed(self.shape.layers))
        parts["adapted copies"] = copied * self.width
        parts["reward models"] = self.reward_parameters * self.width
        saving = self.trained * (self.width if self.settings.method == "full" else 4)
        if self.on_gpu:
            gone_by_then = parts["activations"] + parts["loss"] + states.passing
            parts["optimizer"] += max(0, states.updating - gone_by_then)
            parts["weights"] += max(0, states.embedding - gone_by_then)
            parts["runtime"] = CUDA_ON_DEVICE
            host = LIBRARIES + CUDA_ON_HOST + offloaded + min(SAVED_AT_ONCE, 4 * self.trained)
        else:
            parts["runtime"], host = LIBRARIES, 0
            parts["optimizer"] += offloaded
            parts["runtime"] += self._heap_holes(tokens)
            if self.native:
                parts["runtime"] += NATIVE_KEPT[0] + NATIVE_KEPT[1] * 4 * self.trained
            # The gradients are gone by then.
            parts["saving"], saving = max(0, saving - parts["gradients"]), 0
        return PeakMemory({name: int(size) for name, size in parts.items() if size}, int(host), saving)

    def gathers_to_sample(self, layout: Layout, memory: int) -> bool:
        """Returns whether the whole model fits a device while it generates, when activations are gone."""
        least = SamplingSize(self.shape, self.width).need(self.group, self._sampled_length, own=self.fast)
        return not layout.shards_weights or self._idle(layout, memory) >= gathered_bytes(self) + least

    def sampling(self, layout: Layout, memory: int, has_onednn: bool = True) -> SamplingSize:
        """Sampling takes the memory of training's activations, which are gone then, and half of the spare."""
        need, weights = self.need(layout), self.shape.parameters * self.width
        activations, spare = need.parts["activations"], max(0, int(memory * USABLE_SHARE) - need.device)
        if layout.shards_weights and self.gathers_to_sample(layout, memory):
            free = int(self._idle(layout, memory) - gathered_bytes(self))
            activations, spare = min(activations, free), max(0, spare - int(gathered_bytes(self)))
        elif layout.gathers_by_layer and not self.shape.tied:  # The embeddings are gathered all the same.
            activations = max(0, activations - self.shape.vocabulary * self.shape.hidden * self.width)
        prepacks = has_onednn and not self.on_gpu and self.precision == "fp32" and spare >= weights
        if prepacks:
            spare -= weights
        return SamplingSize(self.shape, self.width, activations + spare // 2, prepacks)

    def _idle(self, layout: Layout, memory: int) -> float:
        """Returns the bytes that are free between two steps."""
        need = self.need(layout)
        gone = need.parts["activations"] + need.parts.get("loss", 0) + states_of(self, layout).passing
        return memory * USABLE_SHARE - need.device + gone

    @property
    def _sampled_length(self) -> int:
        return self.row_tokens() // self.settings.task_spec.sequences

    def row_tokens(self, longest: int | None = None) -> int:
        """Returns the most tokens in one row: a pair has two sides, and a prompt gets a completion."""
        length = longest or self.longest or self.settings.train.max_length or USUAL_LENGTH
        return length * self.settings.task_spec.sequences + self.sampled_tokens

    @property
    def mean_tokens(self) -> float:
        return self.mean + self.sampled_tokens if self.mean else self.row_tokens()

    def token_budget(self, layout: Layout) -> int | None:
        """Returns the tokens in a micro-batch, or None if the user has set its number of rows."""
        if self.settings.compute.micro_batch_size:
            return None
        tokens = layout.micro_batch_size * self.row_tokens()
        on_cpu = CPU_PACKED_TOKENS if self.fast else CPU_PADDED_TOKENS
        return min(tokens, GPU_TOKENS if self.on_gpu else on_cpu)

    def tokens_at_once(self, layout: Layout, longest: int | None = None) -> int:
        row, budget = self.row_tokens(longest), self.token_budget(layout)
        return min(max(row, budget or layout.micro_batch_size * row), self.rows_per_rank * row)

    @cached_property
    def fast(self) -> bool:
        return not why_plain(self.settings, self.shape.family, bool(self.shape.tower))

    @property
    def native(self) -> bool:
        """Whether our CPU kernels are used. The image has the compiler that they need."""
        return self.fast and not self.on_gpu

    @cached_property
    def sampled_tokens(self) -> int:
        return sampled_tokens(self.settings)

    @cached_property
    def group(self) -> int:
        """How many sequences a row becomes."""
        samples = self.settings.task_spec.samples
        return int(self.settings.trl_arguments.get("num_generations") or GROUP_SIZE) if samples else 1

    @property
    def rows_per_rank(self) -> int:
        return -(-self.settings.train.batch_size // self.ranks) * self.group

    @property
    def width(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @cached_property
    def trained(self) -> int:
        """The number of trained parameters."""
        return trained_parameters(self.settings, self.shape)

    @cached_property
    def _adapted_inputs(self) -> int:
        """How many values of a token a layer's adapters read."""
        ordinary = [each for each in adapted(self.settings, self.shape) if not each.experts]
        return sum(each.inputs * each.copies for each in ordinary) // self.shape.layers

    def _activations(self, layout: Layout, tokens: int, length: int) -> float:
        """Sizes what the backward pass keeps."""
        shape, family, settings = self.shape, self.shape.family, self.settings
        in_fp32 = self._checkpointed(layout) > shape.hidden * self.width
        layer = (shape.kept - shape.spared if self.fast else shape.kept) * self.width
        if self.fast and self.on_gpu and settings.method != "full" and not settings.lora.dropout:
            layer -= sum(o for name, _, o in shape.linears if name == "gate_proj") * self.width  # made again
        if self.width == 2 and self.fast and family.built_like != "gpt2":  # whose layers aren't fused
            layer += 4 * shape.hidden * in_fp32  # the norms' inputs
        elif self.width == 2:  # the norms work in fp32, and each adapter keeps its own cast of its input
            layer += 2 * (2 * shape.hidden + self._adapted_inputs)
        if self.on_gpu:
            heads = sum(o for name, _, o in shape.linears if name in ("q_proj", "k_proj"))
            layer += family.architecture.further_norm_inputs(shape.hidden, heads) * self.width
        attention = settings.compute.attention
        flash = self.precision == "bf16" and attention in ("auto", "flash") and not shape.capped_scores
        if self.fast and self.on_gpu and not (flash and family.takes_flash):
            widths = {name: outputs for name, _, outputs in shape.linears}  # each head gets its own keys
            layer += 2 * (widths.get("q_proj", 0) - widths.get("k_proj", 0)) * self.width
        eager = attention == "eager" or (shape.capped_scores and not (self.native and attention == "auto"))
        eager |= family.has_sinks and not self.fast
        if eager or (shape.attention_dropout and not self.on_gpu):  # the scores are stored
            copies = 4 + self.width % 4 + self.width * (2 * shape.attention_dropout + shape.capped_scores)
            layer += shape.heads * length * copies
        recomputed = layout.recomputed(shape.layers)
        inputs = (1 if layout.offload_activations else recomputed) * self._checkpointed(layout)
        return tokens * (inputs + (max(1, shape.layers - recomputed) + 0.5) * layer)

    def _checkpointed(self, layout: Layout) -> int:
        """Sizes a layer's input for one token, which has the embeddings' precision."""
        in_16_bits = layout.gathers_by_layer or (self.on_gpu and layout.shards_optimizer)
        return self.shape.hidden * (4 if self.settings.method == "full" and not in_16_bits else self.width)

    def _sampling(self, length: int) -> float:
        """Sizes one group of completions. More are sampled at a time where there is room."""
        if not self.settings.task_spec.samples:
            return 0
        return SamplingSize(self.shape, self.width).need(self.group, length, own=self.fast)

    def _loss(self, layout: Layout, tokens: int) -> float:
        if self.native and suits_own_head(self.settings.task, layout.sharding):
            held = tokens if self.settings.method == "full" else min(tokens, HEAD_TOKENS)
            return held * self.shape.vocabulary * self.width
        tile = min(tokens, LOSS_TILE[0]) * min(self.shape.vocabulary, LOSS_TILE[1])
        return tile * (self.width if self.on_gpu else CPU_TILE_COPIES * 4)

    def _heap_holes(self, tokens: int) -> float:
        """Sizes the heap's fragmentation, which every layer adds to, even with gradient checkpointing."""
        if tokens * self.shape.hidden * self.width >= HEAP_BLOCK:
            return 0
        share = NATIVE_HOLES if self.native else HEAP_HOLES
        return share * tokens * self.shape.layers * self.shape.kept * self.width
