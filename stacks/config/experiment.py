"""Defines and checks the keys of an experiment's file: the trainer's recipe, and where and how it runs."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from stacks.config import credentials
from trainer.errors import Problem
from trainer.location import experiment_in, names_a_run
from trainer.spec import Data, Execution, Recipe, Settings
from trainer.spec.generation import Generate
from trainer.spec.section import Count

Kind = Literal["job", "jobset", "mpijob", "trainjob"]
Text = Annotated[str, Field(min_length=1)]

# Set by the manifest, an operator or the launcher. Kubeflow Trainer's webhook refuses its own among them.
_RESERVED_VARIABLE = re.compile(
    r"TUNESTACK_.*|PET_.*|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|JOB_COMPLETION_INDEX|K_MPI_JOB_ROLE"
    r"|JAX_(NUM_PROCESSES|PROCESS_ID|COORDINATOR_ADDRESS)|I_MPI_(HYDRA_HOST_FILE|PERHOST)"
    r"|OMPI_MCA_(orte_(default_hostfile|keep_fqdn_hostnames|set_default_slots)|plm_rsh_args)"
)


class Compute(Execution):
    """The `compute` block: where a run goes, as which kind of workload, and within which limits."""

    pool: Text | None = None
    """One of the environment's pools. It may be left out if there is only one."""
    nodes: Annotated[PositiveInt, Field(le=1000)] = 1
    """How many of the pool's nodes the run takes."""
    kind: Kind | None = None
    """Omitted: trainjob if a runtime is set, else jobset if its operator is there, else job."""
    processes_per_node: Annotated[PositiveInt, Field(le=256)] | None = None
    """Omitted: one for each GPU, or one."""
    cpus_per_node: Annotated[PositiveFloat, Field(le=10_000)] | None = None
    """Omitted: the node's share."""
    max_hours: Annotated[PositiveFloat, Field(le=24 * 365)] = 24
    """Wall time, over all restarts."""
    max_restarts: Annotated[int, Field(ge=0, le=100)] = 3
    """Restarts after a failure. Interruptions are free."""
    attempt: Count = 1
    """Raise it to start a failed, stopped or timed-out run again."""
    mpi: Literal["openmpi", "intel"] = "openmpi"
    """What starts an mpijob's ranks."""
    runtime: Literal["torch", "deepspeed", "jax", "mlx", "torchtune"] = "torch"
    """The Kubeflow Trainer runtime of a trainjob."""
    storage: Literal["bucket", "nfs"] = "bucket"
    """Where the run folder is."""


class Experiment(Settings):
    """An experiment's file: the trainer's recipe or a script, and where and how it runs."""

    environments: Annotated[
        tuple[Text, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ] = ()
    """Where it is deployed. Omitted: nowhere, it only runs locally."""
    model: Text | None = None
    """A hub id[@revision], a folder, gs://, nfs://, run://NAME/HASH, or run://NAME (current or best run)."""
    accept_worse: bool = False
    """Whether a `run://` model or reward model may be one whose verdict is worse than its own start."""
    data: Data | None = None
    compute: Compute = Compute()
    env_vars: dict[str, str] = Field(default_factory=dict)
    """Variables for every rank. A credential is refused: it belongs in the environment's `secrets`."""
    sweep: dict[str, tuple[Any, ...]] = Field(default_factory=dict)
    """Dotted keys, each with a list of values: there is a run for each combination."""
    script: Text | None = None
    """Your own Python program, run in place of the trainer. The modules that it imports come with it."""
    args: tuple[str, ...] = ()
    """Arguments for the script, or overrides for torchtune."""
    image: Text | None = None
    """The container image for the script. Omitted: the runtime's."""

    @property
    def uses_trainer(self) -> bool:
        return not self.script and self.compute.runtime != "torchtune"

    @property
    def parent_name(self) -> str | None:
        """The experiment that `model: run://NAME` names. With a hash it names a run, and this is None."""
        return experiment_in(self.model or "")

    @property
    def has_own_functions(self) -> bool:
        return any(":" in each and not names_a_run(each) for each in self.named_functions)

    @property
    def generated_data(self) -> dict[str, str]:
        return self.data.generated if self.data else {}

    def recipe_keys(self) -> dict[str, Any]:
        """Returns the recipe's keys that aren't at their default."""
        include: dict[str, Any] = dict.fromkeys(Recipe.model_fields, True)
        include["compute"] = set(Execution.model_fields)
        keys = self.model_dump(mode="json", include=include, exclude_defaults=True)
        return {key: value for key, value in keys.items() if value != {}}

    @property
    def recipe(self) -> Recipe | None:
        return Recipe.model_validate(self.recipe_keys()) if self.model and self.data else None

    def locations(self) -> Iterator[tuple[str, str]]:
        """Yields each key that names a file, a folder or a model, with the location as it was written."""
        if recipe := self.recipe:
            yield from recipe.locations()
        elif self.model:
            yield "model", self.model
        elif self.data:
            yield from ((f"data.{key}", location) for key, location in self.data.locations())
        if self.script:
            yield "script", self.script
        if self.requirements and not recipe:
            yield "requirements", self.requirements

    def problems(self) -> Iterator[Problem]:
        """Yields the keys that are valid alone, but not together."""
        if recipe := self.recipe:
            yield from recipe.problems()
        if self.accept_worse and not (names_a_run(self.model or "") or self.reward_models):
            yield Problem("has an effect only with a run:// model or reward model; remove it", "accept_worse")
        if not (self.generates or (self.data.train if self.data else self.script)):
            yield Problem("is required; add the file to train on", "data.train")
        if not self.uses_trainer and (self.generates or self.generate != Generate()):
            message = "only our trainer generates; remove it, or the script and the runtime"
            yield Problem(message, "task" if self.generates else "generate")
        if not self.script:
            if not self.model:
                yield Problem("is required; add a hub id or a folder", "model")
            if self.generates and not (self.data and self.data.prompts):
                yield Problem("is required; add the file to answer", "data.prompts")
            if self.image:
                yield Problem("is the image for a script; add `script`, or remove it", "image")
            if self.requirements and not self.has_own_functions:
                yield Problem("are for a script, rewards or scores; add one, or remove it", "requirements")
            if self.args and self.uses_trainer:
                yield Problem("are the arguments of a script; add `script`, or remove them", "args")
        else:
            for key in self.recipe_keys().get("compute", ()):
                yield Problem("has no effect on a script, only on our trainer; remove it", f"compute.{key}")
        if not self.uses_trainer:
            for key in self.eval.model_dump(exclude_defaults=True, exclude={"every_steps"}):
                yield Problem("has an effect only with our trainer; remove it", f"eval.{key}")
        if self.data and not self.uses_trainer:
            ours = {"train_on": self.data.train_on != "all", "ignore_columns": self.data.ignore_columns}
            ours |= {
                key: bool(getattr(self.data, key)) for key in ("system", "prompt", "prompts", "encoding")
            }
            ours |= {
                key: any(not isinstance(e, str) for e in getattr(self.data, key)) for key in ("train", "eval")
            }
            for key in (key for key, used in ours.items() if used):
                yield Problem("has settings that only our trainer reads; remove them", f"data.{key}")
        for name in self.env_vars:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                yield Problem("a variable's name takes only letters, digits and _", f"env_vars.{name}")
            elif _RESERVED_VARIABLE.fullmatch(name):
                yield Problem("is set for you when the run starts; remove it", f"env_vars.{name}")
        yield from self._credential_problems()
        yield from self._kind_problems()

    def _credential_problems(self) -> Iterator[Problem]:
        leak = "looks like a credential, which would reach Terraform's state and the review"
        for name, value in self.env_vars.items():
            if credentials.is_credential(name, value):
                fix = (
                    f"remove it, list {name} under the environment's `secrets`, and run "
                    f"`tunestack secret set {name} --env ENV`; for a local run, export it"
                )
                yield Problem(f"{leak}; {fix}", f"env_vars.{name}")
        for place in credentials.in_arguments(self.args):
            fix = "have the program read a variable, and list that under the environment's `secrets`"
            yield Problem(f"argument {place + 1} {leak}; {fix}", "args")

    def _kind_problems(self) -> Iterator[Problem]:
        compute = self.compute
        if compute.runtime != "torch" and compute.kind not in (None, "trainjob"):
            yield Problem(f"needs kind: trainjob, not {compute.kind}", "compute.runtime")
        if compute.runtime in ("jax", "mlx") and not self.script:
            yield Problem(f"our trainer needs torch; add a `script` for {compute.runtime}", "compute.runtime")
        if compute.runtime == "jax" and (compute.processes_per_node or 1) > 1:
            yield Problem("JAX runs one process on each node; remove it", "compute.processes_per_node")
        if compute.mpi == "intel" and compute.kind != "mpijob":
            yield Problem("Intel MPI needs kind: mpijob", "compute.mpi")
