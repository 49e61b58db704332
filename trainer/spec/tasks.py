"""Lists the tasks, with all that code without torch must know of each. A new task is one row of `TASKS`."""

from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import Field
from pydantic import NonNegativeFloat as Amount
from pydantic import PositiveFloat as Positive

from trainer.spec.section import ONE_OR_MORE, Count

if TYPE_CHECKING:
    from trainer.datasets.kinds import RowKind

T = TypeVar("T")
OneOrMore = Annotated[list[T], ONE_OR_MORE]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]

COMPLETION_TOKENS = 256  # GRPO's, unless max_completion_length is set
GROUP_SIZE = 8  # likewise, num_generations

TRACKING: dict[str, Any] = {
    "report_to": OneOrMore[Literal["none", "tensorboard", "wandb", "mlflow"]],
    "run_name": str,
}
_EVERY_TASK: dict[str, Any] = {
    **TRACKING,
    "adam_beta1": Decay,
    "adam_beta2": Decay,
    "adam_epsilon": Positive,
    "ddp_bucket_cap_mb": Count,
    "ddp_find_unused_parameters": bool,
    "full_determinism": bool,
    "max_grad_norm": Amount,
    "neftune_noise_alpha": Positive,
    "pad_to_multiple_of": Count,
    "router_aux_loss_coef": Amount,
    "tf32": bool,
    "torch_compile": bool,
    "torch_compile_backend": str,
    "torch_compile_mode": str,
    "torch_empty_cache_steps": Count,
    "weight_decay": Amount,
}
# Left out: losses and scalings that compare the rows of a micro-batch, which the hardware decides.
_DpoLoss = Literal[
    "apo_down", "apo_zero", "bco_pair", "discopop", "exo_pair", "hinge", "ipo", "nca_pair", "robust", "sft",
    "sigmoid", "sigmoid_norm", "sppo_hard", "udpo",
]  # fmt: skip


@dataclass(frozen=True)
class TaskSpec:
    """A training objective, such as SFT or DPO, as code without torch knows it."""

    trainer: str
    """Its `Task` class, as `MODULE:CLASS`. It is imported only for a run, since each takes seconds."""
    rows: str
    """Its `RowKind` class, likewise."""
    learning_rates: tuple[float, float]
    """The defaults for an adapter, and for all weights."""
    trl_arguments: dict[str, Any]
    """The arguments that the `trl` block accepts, with their types. A test holds them against TRL's."""
    has_reference: bool = False
    """Whether a frozen reference model scores every row too."""
    is_reward_model: bool = False
    """Whether the model gives a number for an answer, and so writes no text."""
    suits_cpu_head: bool = False
    """Whether the loss needs only what `trainer.fast.head` computes."""
    kl_loss: str | None = None
    """Its default `loss_type`, if that also scores each prompt with another row's answer."""

    @cached_property
    def kind(self) -> "RowKind":
        kind: RowKind = resolve_name(self.rows)()
        return kind

    @property
    def samples(self) -> bool:
        return self.kind.samples

    @property
    def sequences(self) -> int:
        return self.kind.sequences_per_row


TASKS = {
    "sft": TaskSpec(
        "trainer.tasks.sft:Sft",
        rows="trainer.datasets.kinds.completion:CompletionRows",
        learning_rates=(2e-4, 2e-5),
        suits_cpu_head=True,
        trl_arguments={**_EVERY_TASK, "activation_offloading": bool, "loss_type": Literal["nll", "dft"]},
    ),
    "dpo": TaskSpec(
        "trainer.tasks.dpo:Dpo",
        rows="trainer.datasets.kinds.preference:PreferenceRows",
        learning_rates=(5e-6, 1e-6),
        has_reference=True,
        trl_arguments={
            **_EVERY_TASK,
            "activation_offloading": bool,
            "beta": Positive,
            "disable_dropout": bool,
            "discopop_tau": Positive,
            "f_alpha_divergence_coef": float,
            "f_divergence_type": Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"],
            "label_smoothing": Share,
            "ld_alpha": Share,
            "loss_type": OneOrMore[_DpoLoss],
            "loss_weights": list[float],
            "use_weighting": bool,
        },
    ),
    "kto": TaskSpec(
        "trainer.tasks.kto:Kto",
        rows="trainer.datasets.kinds.unpaired:UnpairedRows",
        kl_loss="kto",
        learning_rates=(5e-6, 1e-6),
        has_reference=True,
        trl_arguments={
            **_EVERY_TASK,
            "activation_offloading": bool,
            "beta": Positive,
            "desirable_weight": Positive,
            "disable_dropout": bool,
            "loss_type": Literal["kto", "apo_zero_unpaired"],
            "undesirable_weight": Positive,
        },
    ),
    "reward": TaskSpec(
        "trainer.tasks.reward:Reward",
        rows="trainer.datasets.kinds.preference:PreferenceRows",
        learning_rates=(1e-4, 1e-5),
        is_reward_model=True,
        trl_arguments={
            **{name: kind for name, kind in _EVERY_TASK.items() if name != "router_aux_loss_coef"},
            "activation_offloading": bool,
            "center_rewards_coefficient": Amount,
            "disable_dropout": bool,
        },
    ),
    "grpo": TaskSpec(
        "trainer.tasks.grpo:Grpo",
        rows="trainer.datasets.kinds.prompt:PromptRows",
        suits_cpu_head=True,
        learning_rates=(1e-5, 1e-6),
        trl_arguments={
            **_EVERY_TASK,
            "beta": Amount,
            "chat_template_kwargs": dict[str, Any],
            "delta": Positive,
            "disable_dropout": bool,
            "ds3_gather_for_generation": bool,
            "epsilon": Positive,
            "epsilon_high": Positive,
            "generation_kwargs": dict[str, Any],
            "importance_sampling_level": Literal["token", "sequence"],
            "loss_type": Literal["dapo", "bnpo", "cispo", "dr_grpo", "grpo", "luspo", "sapo", "vespo"],
            "mask_truncated_completions": bool,
            "max_completion_length": Count,
            "min_p": Share,
            "num_generations": Annotated[int, Field(ge=2, le=2**20)],
            "repetition_penalty": Positive,
            "reward_weights": list[float],
            "sapo_temperature_neg": Positive,
            "sapo_temperature_pos": Positive,
            "scale_rewards": Literal["group", "none", True, False],
            "temperature": Positive,
            "top_k": Annotated[int, Field(ge=0, le=10**9)],
            "top_p": Share,
            "use_bias_correction_kl": bool,
        },
    ),
}
if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[*TASKS, "generate"]  # which trains nothing: see generation.py
