"""Decides which runs take the fast path, for the pod and the forecast alike."""

from trainer.spec import Settings
from trainer.spec.families import Family
from trainer.spec.shardings import SHARDINGS
from trainer.spec.tasks import TASKS

# These arguments of TRL count on padded rows, or on transformers' own layers.
PLAIN_ARGUMENTS = "activation_offloading", "neftune_noise_alpha", "router_aux_loss_coef", "torch_compile"


def suits_own_head(task: str, sharding: str) -> bool:
    """Returns whether our output layer for CPUs can be used, which needs its weight whole."""
    return TASKS[task].suits_cpu_head and not SHARDINGS[sharding].shards_weights


def why_plain(settings: Settings, family: Family, images: bool = False) -> str | None:
    """Returns why the run can't take the fast path, or None if it can."""
    if not settings.compute.fast_path:
        return "compute.fast_path is off"
    if images:
        return "the rows have images"
    if settings.task_spec.is_reward_model:
        return "the fast path doesn't know a reward model's head"
    if settings.trust_remote_code:
        return "the fast path doesn't know a model's own code"
    if why := family.why_plain():
        return why
    for name, value in settings.trl_arguments.items():
        if value and name.startswith(PLAIN_ARGUMENTS):
            return f"trl.{name} needs it"
    return None
