"""Takes one rank through a run, from its recipe to its result."""

from functools import partial
from pathlib import Path

from trainer import activity
from trainer.card.card import card_for
from trainer.chat.default_system import with_default_system
from trainer.checkpoints.rows import RowStore
from trainer.checkpoints.store import CheckpointStore, SavedCheckpoint
from trainer.distributed import interruption, out_of_memory, ranks, watchdog
from trainer.distributed.batches import RowOrder
from trainer.errors import BadInput
from trainer.inference.scoring.scores import Scorer
from trainer.model.export import export
from trainer.model.plan import choose_plan
from trainer.model.trained import saved_model
from trainer.model.weights import record_of
from trainer.runs import fingerprints, integrity
from trainer.runs.folder import MODEL, MODEL_CARD, PREDICTIONS_JSONL, PROMPTS, RunFolder
from trainer.spec import Recipe
from trainer.spec.training import chosen_in_words
from trainer.storage import storage_for
from trainer.tasks.assembly import make_task, trl_arguments
from trainer.tokenize import account
from trainer.tokenize.questions import SAMPLES
from trainer.train import format_1, tracking
from trainer.train.description import Announcer, description_of
from trainer.train.evaluation import Evaluation
from trainer.train.progress import Progress
from trainer.train.result import held_out_figures, report_result, totals, with_scores
from trainer.train.saver import BestStepLost, Saver, saved_history
from trainer.train.start import Start, require_same_run, settle


def run(recipe: Recipe, folder: RunFolder, scratch: Path) -> None:
    if problems := list(recipe.problems()):
        raise BadInput(*problems)
    folder.start = ranks.on_first(lambda: folder.start)  # only the first node's launcher knows it
    ranks.on_first(lambda: require_same_run(recipe, folder))
    store = CheckpointStore(storage_for(folder), scratch.with_name("resumed"))
    rows = RowStore(store.place, scratch.with_name("stored"))
    checkpoint = store.newest()
    try:
        _train(settle(recipe, folder, rows, checkpoint), folder, scratch, store, rows, checkpoint)
    except (BadInput, RuntimeError) as error:
        refused = ranks.rank() == 0 if isinstance(error, BadInput) else out_of_memory.is_final(error)
        if refused and not folder.markers():  # The next start is the first, and reads the mended data.
            rows.remove()
        raise


def _train(
    start: Start,
    folder: RunFolder,
    scratch: Path,
    store: CheckpointStore,
    rows: RowStore,
    checkpoint: SavedCheckpoint | None,
) -> None:
    recipe, origin, tokenizer, data = start.recipe, start.origin, start.tokenizer, start.data
    resumed = RunFolder(checkpoint.folder).description() if checkpoint else {}
    ranks.say("\n".join([*account.account(data), *chosen_in_words(start.choices["chosen"])]))
    saved_tokenizer = with_default_system(tokenizer, recipe.data.system)
    scorer = Scorer(recipe.eval.all_scores, data.questions, tokenizer)
    plan = choose_plan(
        recipe,
        origin.config,
        resumed.get("precision"),
        data.longest,
        data.mean,
        images=bool(data.image_encoder),
        adapter=origin.adapter,
    )
    if not start.is_stored:
        rows.put(data.folder, start.choices)
    history, changed = saved_history(checkpoint), start.choices.get("rows_changed_after_step")
    if changed:
        ranks.say(f"its rows differ since step {changed}, so its held-out figures no longer compare")
        format_1.set_figures_aside(history, changed)

    order = RowOrder(len(data.train), recipe.train, start.choices["steps"], start.choices["warmup_offset"])
    wandb_id = ranks.on_first(lambda: tracking.wandb_run_id(folder, resumed))
    arguments = trl_arguments(recipe, plan, origin.config, order.steps, scratch) | tracking.prepare(
        recipe, folder, scratch, wandb_id
    )
    task = make_task(
        recipe, plan, origin, tokenizer, data, arguments, order, checkpoint.step if checkpoint else 0
    )
    weights = start.choices.get(fingerprints.WEIGHTS, {})
    if unrecorded := {role: source for role, source in origin.sources.items() if role not in weights}:
        weights = weights | ranks.on_first(lambda: record_of(unrecorded))  # The hub's are here only now.
    description = description_of(task, start.choices | {fingerprints.WEIGHTS: weights}, wandb_id)
    progress = Progress(task, folder, history)
    saver = Saver(task, store, checkpoint, description, history, scratch)
    events = tracking.EventCopier(folder, scratch)
    evaluation = Evaluation(task, scorer, history, data)
    for callback in Announcer(task, folder, description), evaluation, saver, progress:
        task.add_callback(callback)
    tracking.hide_token_accuracy(task)
    task.add_callback(events)
    card = partial(
        card_for, saved_model(recipe, origin, task.model, saved_tokenizer, plan.precision, data.folder)
    )

    def save_model(step: int) -> None:
        prompts = data.folder / PROMPTS
        files = export(
            task.model,
            saved_tokenizer,
            card(step),
            plan.dtype,
            store.place,
            scratch,
            origin,
            data.image_encoder,
            prompts,
        )
        ranks.on_first(lambda: folder.add_to_description({integrity.MODEL_FILES: files}))

    try:
        with task.model.get_input_embeddings().register_forward_pre_hook(activity.pulse):
            task.train()
            task.stop_if_asked()
            saver.wait()
            watchdog.training.clear()
            # The model and the last step are saved first, so that nothing that fails later can lose either.
            try:
                kept = saver.restore_best()
                save_model(kept)
            except BestStepLost:
                save_model(task.state.global_step)
                raise
            finally:
                saver.save_last()
            reported, comparison = evaluation.measure_reported(), evaluation.compare()
    except interruption.Interrupted:
        saver.save_before_stopping()
        ranks.on_first(progress.write)
        ranks.on_first(events.copy)
        message = f"stopped after step {task.state.global_step}; start it again to resume"
        raise interruption.Interrupted(message) from None

    def finish() -> None:
        result = totals(history) | held_out_figures(task, data, history, kept, reported)
        result |= {"rows_changed_after_step": changed} if changed else {}
        result = with_scores(result, comparison, data) | {"rows": account.result_keys(data)}
        result |= {"best": {"by": recipe.stopping_criterion, "step": kept}} if recipe.eval.best else {}
        result |= {"stopped_early": True} if task.stopped_early else {}
        progress.write()
        events.copy()
        if scorer.names:
            folder.write_lines(PREDICTIONS_JSONL, comparison.predictions())
        card(kept, result).save(scratch / MODEL_CARD)
        store.place.put(f"{MODEL}/{MODEL_CARD}", scratch / MODEL_CARD)
        report_result(folder, result, comparison.texts()[:SAMPLES], scratch)
        saver.remove_temporary()

    ranks.on_first(finish)
    watchdog.retire()
    tracking.finish()
