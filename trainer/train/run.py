"""Takes one rank through a run, from its recipe to its result."""

import os
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trainer import activity, variables
from trainer.chat.default_system import with_default_system
from trainer.checkpoints.marked import RowStore
from trainer.checkpoints.store import CheckpointStore
from trainer.distributed import interruption, out_of_memory, ranks, watchdog
from trainer.distributed.batches import StepSchedule
from trainer.errors import BadInput
from trainer.inference.scoring.judge.client import JudgeClient, JudgeRefused, JudgeUnavailable
from trainer.inference.scoring.judge.start import checked_judge
from trainer.inference.scoring.scores import Scorer
from trainer.internals.transformers import attention_of
from trainer.model.export import ModelExporter
from trainer.model.plan import ExecutionPlan, choose_plan
from trainer.model.weights import record_of
from trainer.runs.billed_time import EVALUATING, SAVING, split_in
from trainer.runs.folder import PREDICTIONS_JSONL, ROWS, RunFolder
from trainer.spec import Recipe
from trainer.spec.training import chosen_in_words
from trainer.storage import storage_for
from trainer.tasks.assembly import make_task
from trainer.tasks.state import TrainingState
from trainer.tokenize.account import account
from trainer.tokenize.questions import SAMPLES
from trainer.train import tracking
from trainer.train.benchmarking import Benchmarker
from trainer.train.checkpointer import BestStepLost, Checkpointer
from trainer.train.clock import PhaseClock
from trainer.train.evaluation import Evaluator
from trainer.train.loop import TrainingLoop
from trainer.train.progress import ProgressLogger
from trainer.train.result import copy_model_to_bucket, report_result, result_of
from trainer.train.resume import ResumePoint
from trainer.train.start import RunInputs, require_same_run, resolve_inputs

LIBRARIES = "accelerate", "bitsandbytes", "datasets", "deepspeed", "peft", "torch", "transformers", "trl"


def run(recipe: Recipe, folder: RunFolder, scratch: Path) -> None:
    if problems := list(recipe.problems()):
        raise BadInput(*problems)
    folder.start = ranks.on_first(lambda: folder.start)  # only the first node's launcher knows it
    ranks.on_first(lambda: require_same_run(recipe, folder))
    judge = checked_judge(recipe, folder)
    store = CheckpointStore(storage_for(folder), scratch.with_name("resumed"))
    rows = RowStore(store.storage, ROWS, scratch.with_name("stored"))
    resume = ResumePoint.find(store)
    try:
        inputs = resolve_inputs(recipe, folder, rows, resume)
        loop, exporter = _set_up(inputs, resume, store, rows, scratch, judge)
        try:
            _train_and_report(inputs, loop, exporter, scratch)
        finally:
            loop.clock.stop_recording()
    except (BadInput, RuntimeError) as error:
        refused = ranks.rank() == 0 if isinstance(error, BadInput) else out_of_memory.is_final(error)
        if refused and not folder.markers():  # The next start is the first, and reads the mended data.
            rows.remove()
        raise
    watchdog.retire()
    tracking.finish()


def _set_up(
    inputs: RunInputs,
    resume: ResumePoint,
    store: CheckpointStore,
    rows: RowStore,
    scratch: Path,
    judge: JudgeClient | None,
) -> tuple[TrainingLoop, ModelExporter]:
    """What can be refused without the weights comes first."""
    recipe, origin, data, choices = inputs.recipe, inputs.origin, inputs.data, inputs.choices
    folder = store.storage.folder
    ranks.say("\n".join([*account(data), *chosen_in_words(choices.chosen)]))
    saved_tokenizer = with_default_system(inputs.tokenizer, recipe.data.system)
    scorer = Scorer(recipe.eval.all_scores, data.questions, inputs.tokenizer, judge)
    plan = choose_plan(
        recipe,
        origin.config,
        resume.description.get("precision"),
        data.longest,
        data.mean,
        images=bool(data.image_encoder),
        adapter=origin.adapter,
        earlier_rules=not origin.divides_rank,
    )
    benchmarker = Benchmarker(recipe.eval, plan, inputs.tokenizer, folder, resumes=bool(resume.step))
    if not inputs.is_stored:
        rows.put(data.folder, choices.to_json())
    order = StepSchedule(len(data.train), recipe.train, choices.steps, choices.warmup_offset)
    state = TrainingState(recipe, plan, order, resume.history(choices.rows_changed_after_step), resume.step)
    wandb_id = ranks.on_first(lambda: tracking.wandb_run_id(folder, resume.description))
    trackers = tracking.prepare(recipe, folder, scratch, wandb_id)

    task = make_task(state, origin, inputs.tokenizer, data, trackers, scratch)
    description = description_of(inputs, plan, task.model, wandb_id)
    clock = PhaseClock(folder)
    loop = TrainingLoop(
        task,
        state,
        resume,
        folder,
        description,
        Evaluator(state, task, scorer, data, benchmarker),
        Checkpointer(state, store, description, clock, scratch),
        ProgressLogger(state, folder),
        tracking.EventCopier(folder, scratch),
        clock,
    )
    exporter = ModelExporter(recipe, plan, origin, task.model, saved_tokenizer, data, store.storage, scratch)
    return loop, exporter


def _train_and_report(inputs: RunInputs, loop: TrainingLoop, exporter: ModelExporter, scratch: Path) -> None:
    state, checkpointer, clock = loop.state, loop.checkpointer, loop.clock
    try:
        with loop.task.model.get_input_embeddings().register_forward_pre_hook(activity.pulse):
            loop.train()
            clock.switch(SAVING)
            kept = _save_model(checkpointer, exporter)
            loop.evaluator.scorer.outlasts_judge = True  # `tunestack score` needs no GPU to make up for it
            with clock.during(EVALUATING):
                final = loop.evaluator.measure_trained()
    except (interruption.Interrupted, JudgeRefused) as error:
        checkpointer.save_before_stopping()
        ranks.on_first(loop.flush)
        if isinstance(error, JudgeRefused):
            raise
        why = f"{error}, so the run " if isinstance(error, JudgeUnavailable) else ""
        message = f"{why}stopped after step {state.step}; start it again to resume"
        raise interruption.Interrupted(message) from None

    def report() -> None:
        result = result_of(state, inputs, final, kept)
        loop.flush()
        if final.comparison.scorer.names:
            loop.folder.write_lines(PREDICTIONS_JSONL, final.comparison.predictions())
        exporter.save_card(kept, result)
        copy_model_to_bucket(loop.folder)
        clock.stop_recording()
        loop.folder.add_to_description(split_in(loop.folder))
        report_result(loop.folder, result, final.comparison.texts()[:SAMPLES], scratch)
        checkpointer.remove_temporary()

    ranks.on_first(report)


def _save_model(checkpointer: Checkpointer, exporter: ModelExporter) -> int:
    """Saves the model, and the last step if that failed or is affordable. Returns the kept step."""
    try:
        try:
            kept = checkpointer.restore_best()
        except BestStepLost:
            exporter.save(checkpointer.state.step)
            raise
        exporter.save(kept)
    except BaseException:
        checkpointer.save_last()
        raise
    if checkpointer.affords_last():
        checkpointer.save_last()
    return kept


def description_of(inputs: RunInputs, plan: ExecutionPlan, model: Any, wandb_id: str) -> dict[str, Any]:
    """Returns the fields of run.json. Every rank must call this, once the weights are loaded."""
    weights = inputs.choices.weights or {}
    if unrecorded := {role: source for role, source in inputs.origin.sources.items() if role not in weights}:
        weights = weights | ranks.on_first(lambda: record_of(unrecorded))  # The hub's are here only now.
    return {
        **replace(inputs.choices, recipe=inputs.recipe, weights=weights).to_json(),
        "wandb_run_id": wandb_id,
        "versions": {library: version(library) for library in LIBRARIES},
        "device": ranks.device().type,
        "hardware": os.environ.get(variables.HARDWARE),
        "world_size": ranks.world_size(),
        "precision": plan.precision,
        "attention": plan.packed_attention or attention_of(model),
        "fast_path": bool(plan.packed_attention),
        "kernels": plan.kernels.proven,
        "kernels_replaced": plan.kernels.replaced,
        **asdict(plan.layout),
        "micro_batch_halvings": int(os.environ.get(variables.HALVINGS, 0)),
    }
