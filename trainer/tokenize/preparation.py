"""Reads, splits and tokenizes a recipe's rows into a folder, once on each node."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cache as memoized
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from trainer.chat.parser import ResponseParser
from trainer.chat.tokenizer import has_stand_in_template
from trainer.datasets.files import DataFile, listing
from trainer.errors import BadInput, Problem
from trainer.runs.folder import FACTS, QUESTIONS, ROWS, TOKENS
from trainer.sources import scratch
from trainer.sources.locations import ModelSource, resolve_model
from trainer.spec import Recipe
from trainer.spec.training import Images
from trainer.tokenize import selection
from trainer.tokenize.dataset import IMAGES, INDICES, TokenizedDataset, arrow_file
from trainer.tokenize.encoding import Encoder
from trainer.tokenize.held_out import HeldOutRows
from trainer.tokenize.image_encoder import HasImages, ImageEncoder, stored_state
from trainer.tokenize.questions import question_count, questions_of, stored_count
from trainer.tokenize.rules import RowRules
from trainer.tokenize.shots import ShotSample, shot_prompts
from trainer.tokenize.writing import RowFile, RowWriter

NO_VISION_FIX = "name a model with a vision tower and its processor files, or leave the images out"
Files = dict[str, list[DataFile]]


def prepare(
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase,
    cache: Path | None = None,
    processors: Sequence[ModelSource] | None = None,
    rules: RowRules | None = None,
    keys: Sequence[str] = ("train", "eval"),
) -> TokenizedDataset:
    """Returns the rows of these `keys` of `data`, in file order.

    `processors` are the places to look for the image processor in; by default, the recipe's model.
    """
    rules = rules or RowRules(recipe)
    files, passed_over = _files(recipe, keys)
    own = (cache or scratch() / "data") / _cache_key(rules, tokenizer, files, passed_over)
    own.mkdir(parents=True, exist_ok=True)
    folder, sources, done = own / ROWS, own / "images", own / "done"

    @memoized
    def image_encoder() -> ImageEncoder | None:
        model_sources = [resolve_model(recipe.model)] if processors is None else processors
        return ImageEncoder.find(model_sources, tokenizer, recipe.images.processor, sources)

    def write() -> dict[str, Any]:
        try:
            return _write(rules, tokenizer, files, folder, None)
        except HasImages as first:  # So a run of text alone never loads a processor.
            if not image_encoder():
                message = f"has an image, but '{recipe.model}' takes none; {NO_VISION_FIX}"
                raise BadInput(Problem(message, file=first.args[0], line=first.args[1])) from None
        return _write(rules, tokenizer, files, folder, image_encoder())

    with FileLock(own / "lock"):
        if not (done.exists() and done.read_text() == stored_state(sources)):
            done.unlink(missing_ok=True)
            for each in folder, sources:
                shutil.rmtree(each, ignore_errors=True)
            (folder / TOKENS).mkdir(parents=True)
            (folder / FACTS).write_text(json.dumps(write() | {"passed_over": passed_over}))
            done.write_text(stored_state(sources))
    prepared = TokenizedDataset.open(folder, recipe, tokenizer, image_encoder)
    if recipe.images != Images() and not prepared.image_encoder:
        raise BadInput(Problem("has no effect, as no row has an image; remove it", "images"))
    return prepared


def _files(recipe: Recipe, keys: Sequence[str]) -> tuple[Files, dict[str, dict[str, str]]]:
    """Returns the files to read for each key, and those that neither key reads."""
    files: Files = {}
    others: dict[str, dict[str, str]] = {}
    problems: list[Problem] = []
    data = recipe.data
    trained = {source.path for source in data.sources("train")}
    for key in keys:
        for entry, source in enumerate(data.sources(key)):
            try:
                found = listing(source.path, key, entry, source.path in trained, data.encoding_of(source))
            except BadInput as error:
                problems += error.problems
            else:
                files.setdefault(key, []).extend(found.files)
                others.setdefault(key, {}).update(found.passed_over)
    if problems:
        raise BadInput(*problems)
    read = {file.name for each in files.values() for file in each}
    return files, {key: {n: why for n, why in each.items() if n not in read} for key, each in others.items()}


def _cache_key(rules: RowRules, tokenizer: PreTrainedTokenizerBase, files: Files, *others: object) -> str:
    recipe, package = rules.recipe, Path(__file__).parents[1]
    folders = "chat", "datasets", "tokenize"
    code = [path.read_bytes() for name in folders for path in sorted((package / name).rglob("*.py"))]
    states = [(key, file, file.path.stat()) for key, each in files.items() for file in each]
    parts = (
        (code, rules, others),
        (recipe.task, recipe.train.max_length, recipe.train.seed, recipe.data, recipe.trl),
        [(key, file, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for key, file, state in states],
        (recipe.eval, recipe.model, recipe.images),
        (tokenizer.chat_template, tokenizer.special_tokens_map),
        _vocabulary(tokenizer),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _vocabulary(tokenizer: PreTrainedTokenizerBase) -> Any:
    if not tokenizer.is_fast:
        return sorted(tokenizer.get_vocab().items())
    tokenizer.backend_tokenizer.no_truncation()  # a tokenizer.json may have been saved with either turned on
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer.backend_tokenizer.to_str()


def _write(
    rules: RowRules,
    tokenizer: PreTrainedTokenizerBase,
    files: Files,
    folder: Path,
    image_encoder: ImageEncoder | None,
) -> dict[str, Any]:
    """Writes all files but that of the facts, and returns those."""
    recipe = rules.recipe
    options = dict(recipe.trl_arguments.get("chat_template_kwargs", {}))
    encoder = Encoder(
        tokenizer, recipe.task, train_on=recipe.data.train_on, options=options, image_encoder=image_encoder
    )
    held_out = HeldOutRows(rules, stored_count(recipe))
    with ExitStack() as stack:
        sides = {}
        for key in "train", "eval":
            file = RowFile(folder / arrow_file(key), recipe.task_spec.kind, bool(image_encoder))
            sides[key] = stack.enter_context(closing(file))
        writers = {key: RowWriter(key, rules, encoder, sides, held_out) for key in files}
        for key, writer in writers.items():  # The training rows come first.
            writer.write(files[key])
            own = [np.frombuffer(each, np.uint64) for each in (writer.prompts, writer.written_prompts)]
            held_out.trained = np.concatenate([held_out.trained, *own])
            held_out.trained.sort()
    if problems := [problem for writer in writers.values() for problem in writer.problems]:
        raise BadInput(*problems)

    digest = hashlib.sha256(b"".join(side.digest.digest() for side in sides.values()))
    shares, indices = [], {}
    if training := writers.get("train"):
        shares = training.trained
        if epoch := selection.epoch(recipe, shares):
            shares, indices["epoch"] = list(map(len, epoch)), np.concatenate(epoch)
            digest.update(indices["epoch"].astype("<i8").tobytes())
    of_held_out = _divide_held_out(rules, held_out, training.shots if training else None, encoder, folder)
    np.savez(folder / INDICES, allow_pickle=False, **indices, **of_held_out.pop("indices"))
    if image_encoder:
        image_encoder.pack(folder / TOKENS / IMAGES)
    longest = max(*encoder.prompt_lengths, *(side.longest for side in sides.values()))
    unused_stand_in = "templated" not in encoder.forms and has_stand_in_template(tokenizer)
    return {
        "fingerprint": digest.hexdigest()[:16],
        "counts": {key: asdict(writer.counts) for key, writer in writers.items()},
        "split_texts": sum(writer.split for writer in writers.values()),
        "shares": [(source.path, share) for source, share in zip(recipe.data.sources("train"), shares)],  # noqa: B905
        "columns": list(sides["train"].columns | sides["eval"].columns),
        "chat_template": None if unused_stand_in else tokenizer.chat_template,
        "images": bool(image_encoder),
        "longest": min(longest, recipe.train.max_length or longest),
        "mean": sides["train"].tokens / (sides["train"].rows or 1) or None,
        **of_held_out,
    }


def _divide_held_out(
    rules: RowRules, held_out: HeldOutRows, shots: ShotSample | None, encoder: Encoder, folder: Path
) -> dict[str, Any]:
    """Gives each held-out row its use, and writes the questions, their few-shot prompts and the lineage."""
    prompts, sample = held_out.prompts, held_out.sample()
    trained, scored = held_out.among(held_out.trained), np.zeros(len(prompts), np.bool_)
    scored[[each.row for each in sample[: question_count(rules.recipe)]]] = True
    uses = rules.uses(prompts, trained, held_out.among(rules.earlier.chose), scored)
    deciding = uses.choosing if uses.choosing.any() else uses.reporting
    parser, asked = ResponseParser(encoder.tokenizer), []
    for _, row, example, record in sample:
        own = [
            replace(
                question,
                row=row,
                prompt_hash=int(prompts[row]),
                trained=bool(trained[row]),
                chooses=bool(uses.choosing[row]),
                decides=bool(deciding[row]),
            )
            for question in questions_of(example, record, rules.for_questions(encoder, example), parser)
        ]
        asked.append((example, own))
    questions = [question for _, own in asked for question in own]
    if shots and asked and rules.recipe.eval.shots:
        shot_prompts(shots, asked, encoder, rules.recipe.eval, rules.positions).save(folder)
    (folder / QUESTIONS).write_text(json.dumps([vars(question) for question in questions], default=str))
    if images := encoder.image_encoder:
        images.pack(folder / IMAGES, {name for question in questions for name in question.images})
    chose = np.union1d(rules.earlier.chose, held_out.prompts_of(deciding & rules.chooses))
    replace(rules.earlier, trained=held_out.trained, chose=chose).save(folder)
    return {
        "askable": held_out.askable,
        "held_out": {
            "rows": len(prompts),
            "trained": int(trained.sum()),
            "trained_in_loss": int((trained & uses.reporting).sum()),
            "choosing": int(uses.choosing.sum()),
            "flattered": uses.flattered,
            "by_hash": rules.splits_by_hash,
            "unchecked": not rules.earlier.complete,
            "fingerprint": held_out.fingerprint(uses.choosing | uses.reporting),
        },
        "indices": {
            "choosing": np.flatnonzero(uses.choosing),
            "reporting": np.flatnonzero(uses.reporting),
            "reported_prompts": prompts[uses.reporting],
        },
    }
