"""Holds a conversation with a model, and streams each answer as it is generated."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import BatchFeature, GenerationConfig
from transformers.generation.streamers import BaseStreamer

from trainer.card.saved import Prompting
from trainer.chat import ChatTemplate, Message, TemplateRefusal
from trainer.chat.parser import Answer, ResponseParser
from trainer.chat.tokenizer import adds_bos
from trainer.datasets.images import RowImage
from trainer.datasets.messages import IMAGE
from trainer.datasets.rows import BrokenRow
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.local.finished import FinishedRun
from trainer.model.origin import StartingModel, find_origin
from trainer.model.trained import load_to_generate, saved_tokenizer, set_up_generation
from trainer.model.weights import require_same_weights
from trainer.runs.folder import ROWS
from trainer.sizing.lengths import UNLIMITED
from trainer.tokenize.image_encoder import ImageEncoder


class Conversation:
    """A chat with a model, with its turns so far. Without a chat template, each text is continued alone."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        options: dict[str, Any],
        new_tokens: int,
        temperature: float,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """`options` are the run's arguments for the chat template."""
        set_up_generation(model, tokenizer)
        self.model, self.tokenizer, self.options = model.eval(), tokenizer, options
        self.template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self.parser = ResponseParser(tokenizer)
        self.history: list[Message] = []
        self.image_encoder, self.attached = image_encoder, list[RowImage]()
        self.is_chat, self.takes_images = bool(self.template), bool(image_encoder)
        self.positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or UNLIMITED
        self.new_tokens = new_tokens
        self.stops = model.generation_config.eos_token_id
        self.sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}

    def attach(self, file: Path) -> None:
        """Adds an image to the next question."""
        if not (self.image_encoder and self.template):
            raise BadInput(Problem("this model takes no images", file=str(file)))
        if not file.is_file():
            raise BadInput(Problem("there is no such file", file=str(file)))
        try:
            image = RowImage(str(file), RowImage(str(file), file=file).read())
            self.image_encoder.keep(image)
        except BrokenRow as error:
            raise BadInput(str(error)) from None
        self.attached.append(image)

    def answer(self, text: str, show: Callable[[Answer], None]) -> Answer:
        """Passes to `show` as much of the answer as is certain, after each token."""
        asked: Message = {"role": "user", "content": IMAGE * len(self.attached) + text}
        if self.attached:
            asked["images"], self.attached = self.attached, []
        prompt = self._fitting_prompt(asked)
        config = GenerationConfig(
            max_new_tokens=min(self.new_tokens, self.positions - len(prompt)),
            do_sample=bool(self.sampling),
            repetition_penalty=1.0,
            use_cache=True,
            disable_compile=True,
            eos_token_id=self.stops,
            pad_token_id=self.stops[0],
            **self.sampling,
        )
        streamer = _Streamer(lambda ids: show(self.parser.so_far(prompt, ids)), self.stops)
        tokens = torch.tensor([prompt], device=ranks.device())
        pixels = {}
        if self.image_encoder and (images := _images([*self.history, asked])):
            hashes = [self.image_encoder.keep(each)[0] for each in images]
            pixels = self.image_encoder.inputs(tokens, [hashes])
        with torch.no_grad():
            self.model.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                generation_config=config,
                streamer=streamer,
                **BatchFeature(pixels).to(ranks.device(), dtype=self.model.dtype),
            )
        answer = self.parser.parse(prompt, streamer.ids, streamer.stopped)
        if self.template:
            self.history += [asked, {"role": "assistant", "content": answer.text}]
        return answer

    def _fitting_prompt(self, asked: Message) -> list[int]:
        """Forgets the oldest turns until there is room for an answer."""
        room = self.positions - min(self.new_tokens, self.positions // 2)
        while len(prompt := self._prompt(asked)) > room and self.history:
            del self.history[:2]
            ranks.say("the model's context is full, so the oldest question and answer are left out")
        if len(prompt) >= self.positions:
            raise BadInput(
                f"the prompt has {len(prompt):,} tokens, and the model only {self.positions:,} positions; "
                "shorten it"
            )
        return prompt

    def _prompt(self, asked: Message) -> list[int]:
        text = asked["content"]
        if self.template:
            try:
                turns = [{key: turn[key] for key in ("role", "content")} for turn in [*self.history, asked]]
                text = self.template.write(turns, [], self.options, prompt=True).text
                if self.image_encoder and (images := _images([*self.history, asked])):
                    text = self.image_encoder.expand(text, images).text
            except (TemplateRefusal, BrokenRow) as error:
                raise BadInput(f"the chat template can't write this turn: {error}; reword it") from None
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        bos = self.tokenizer.bos_token_id
        lacks_bos = not self.template and adds_bos(self.tokenizer) and tokens[:1] != [bos]
        return [bos, *tokens] if lacks_bos else tokens


def _images(turns: list[Message]) -> list[RowImage]:
    return [image for turn in turns for image in turn.get("images", ())]


class _Streamer(BaseStreamer):
    """A streamer for `generate` that gathers an answer's tokens, without the prompt's and the stop token."""

    def __init__(self, changed: Callable[[list[int]], None], stops: list[int]) -> None:
        self.changed, self.stops = changed, stops
        self.ids: list[int] = []
        self.stopped = False

    def put(self, value: torch.Tensor) -> None:
        if value.dim() == 1:  # The prompt comes first, as a batch of one row.
            self.stopped = int(value) in self.stops
            if not self.stopped:
                self.ids.append(int(value))
                self.changed(self.ids)

    def end(self) -> None:
        pass


def conversation_with(
    run: FinishedRun, before: bool, moved: str | None, new_tokens: int, temperature: float
) -> Conversation:
    """`before` takes the model that the run began with. It gets the run's template and system prompt too."""
    trained = origin_of(run, str(run.folder.model.absolute()), None, moved)
    origin = _before_training(run, trained, moved) if before else trained
    if before:
        origin = replace(origin, quantises_experts=trained.quantises_experts)
        require_same_weights(run.description, "model", origin.source)
    print(f"Loading {origin.source.name if before else run.name}")
    tokenizer = saved_tokenizer(trained, run.settings.trust_remote_code)
    model = load_to_generate(origin, run.settings, run.description.precision)
    options = dict(Prompting.of(run.settings, run.folder.path / ROWS).template_arguments)
    image_encoder = None
    if origin.vision:
        atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="tunestack-chat-")))
        image_encoder = ImageEncoder.find(trained.processors, tokenizer, {}, folder)
    return Conversation(model, tokenizer, options, new_tokens, temperature, image_encoder)


def _before_training(run: FinishedRun, trained: StartingModel, moved: str | None) -> StartingModel:
    """That is the experiment's `model`, which may itself be an adapter."""
    model = run.description.recipe.get("model")
    if not (model or moved or trained.adapter):
        raise BadInput(Problem("the run doesn't say which model it began with; add --base-model", "--base"))
    if not model:
        return origin_of(run, moved or trained.base.path, None if moved else trained.base.revision, None)
    try:
        first = origin_of(run, model, run.description.model_revision, moved)
    except BadInput:
        if not moved:
            raise
    else:
        if first.adapter or not moved:
            return first
    return origin_of(run, moved, None, None)


def origin_of(run: FinishedRun, model: str, revision: str | None, base: str | None) -> StartingModel:
    try:
        return find_origin(model, run.settings.trust_remote_code, revision, base)
    except BadInput as error:
        causes = [problem for problem in error.problems if "--base" not in problem.message]
        raise BadInput(*causes, "if the base model has moved, give its place with --base-model") from None
