"""Works out how an engine must load a finished run's model, and by which requests a replica is checked."""

import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainer.card.saved import Adapter, Prompting, SavedModel
from trainer.card.vllm import why_merged
from trainer.chat import ChatTemplate
from trainer.chat.parser import Answer
from trainer.chat.tokenizer import generation_stops
from trainer.chat.vllm_parsers import parser_options
from trainer.errors import BadInput
from trainer.inference.scoring.budget import FEWEST_TOKENS
from trainer.inference.scoring.built_in import SCORES
from trainer.internals.transformers import processor_needs_torchvision, serve_parses_calls
from trainer.local.finished import FinishedRun
from trainer.local.gguf.prompts import Prompter
from trainer.local.prompted import PromptedModel
from trainer.local.stored_questions import StoredQuestions
from trainer.model.trained import base_stops, saved_tokenizer
from trainer.runs.changes import Line
from trainer.runs.folder import ADAPTER_CONFIG, read_json
from trainer.serve.check import CHAT, COMPLETIONS, CheckedAnswer, ReplicaCheck
from trainer.sizing.lengths import positions_of
from trainer.spec.families import Family
from trainer.spec.vllm import NOT_IN_FP16
from trainer.tokenize.questions import Question

CHECKED_ROWS = 40
STAND_IN = "rouge_l"  # for a judge's or a function's score


class ServableRun:
    """A finished run as a server will have it. No weights are loaded."""

    def __init__(self, run: FinishedRun) -> None:
        self.run, self.stored = run, StoredQuestions(run)
        self.answered = self.stored.scored(CHECKED_ROWS)
        self.answered = self.answered or self.stored.answered(run.result.get("samples", []), CHECKED_ROWS)
        if not self.answered:
            fix = "train it with our trainer, and with data.eval or data.eval_fraction"
            raise BadInput(
                f"{run.name} stored no held-out rows with its answers, to check a replica by; {fix}"
            )
        self.prompted = PromptedModel.of_run(run, run.moved_base)
        self.origin = self.prompted.origin
        self.tokenizer = saved_tokenizer(self.origin, run.settings.trust_remote_code)

    @property
    def parsers(self) -> list[str]:
        return shlex.split(" ".join(parser_options(self.tokenizer, self.prompted.options)))

    @property
    def positions(self) -> int:
        return positions_of(self.origin.config.to_dict())

    @property
    def takes_fp16(self) -> bool:
        kinds = {each.model_type for each in (self.origin.config, self.origin.config.get_text_config())}
        return not any(kind in NOT_IN_FP16 or Family.of(kind).overflows_in_fp16 for kind in kinds)

    def require_cpu_engine(self) -> None:
        """That engine loads a model's whole processor, even for text."""
        if processor_needs_torchvision(self.origin.config):
            lacks = "its processor needs torchvision, which the trainer's image lacks"
            raise BadInput(f"a CPU's server can't load {self.run.name}, since {lacks}; choose a GPU pool")

    def require_tools(self, *, on_gpu: bool) -> None:
        """Refuses a model that was scored with tools, if an app that sends those would get no calls."""
        if not any(self.stored.questions[index].tools for index in self.answered):
            return
        if not ChatTemplate(self.tokenizer).takes_tools:
            cause, fix = "its chat template takes none", "train it with a `data.chat_template` that does"
        elif on_gpu and "--tool-call-parser" not in self.parsers:
            cause, fix = "vLLM has no parser for its calls", "train it with another `data.chat_template`"
        elif not on_gpu and not serve_parses_calls(self.tokenizer, self.origin.config):
            cause, fix = "a CPU's server has no parser for its calls", "choose a GPU pool"
        else:
            return
        raise BadInput(f"{self.run.name} can't be served with its tools, since {cause}; {fix}")

    def why_merged(self, *, on_gpu: bool) -> str | None:
        """Returns why the engine can't take the adapter as it is. None also for a whole model."""
        if not self.origin.adapter:
            return None
        if not on_gpu:
            return "a CPU's server takes no adapter"
        run, own = self.run, base_stops(self.origin)
        stops = generation_stops(self.tokenizer, own)
        config = (read_json(run.folder.model / ADAPTER_CONFIG) or {}) | {
            "base_model_name_or_path": self.origin.base.path
        }
        adapter = Adapter(config, self.origin.config.to_dict(), [] if set(stops) <= set(own) else stops)
        saved = SavedModel(run.settings, run.description.precision, None, adapter, Prompting({}), True, False)
        return why_merged(saved, adapter)

    def check(self) -> ReplicaCheck:
        system = self.prompted.form.data.system
        prompter = Prompter(self.prompted.tokenizer, self.tokenizer, system, self.prompted.options)
        answers = [
            self._asked(prompter, self.stored.questions[index], line) for index, line in self.answered.items()
        ]
        scores = [name for name in self.run.result.score_names if name in SCORES]
        if not scores and all(each.question.reference and not each.question.misreading for each in answers):
            scores = [STAND_IN]
        return ReplicaCheck(scores, answers)

    def _asked(self, prompter: Prompter, question: Question, line: Line) -> CheckedAnswer:
        """A run without scores kept only the text of a few answers, each within a fixed room."""
        expected: Any = line.get("after_message") or {"content": line["after"]}
        written = Answer(expected.get("content") or "", tool_calls=expected.get("tool_calls", ())).text
        length = len(
            self.tokenizer.encode(expected.get("reasoning_content", "") + written, add_special_tokens=False)
        )
        room = max(1, length) if expected.get("cut_off") else 2 * length + FEWEST_TOKENS
        room = room if "after_message" in line else FEWEST_TOKENS
        prompt = prompter.of_question(question)
        request: dict[str, Any] = prompt.request() if prompt.messages else {"prompt": prompt.text}
        parts = (
            part
            for turn in request.get("messages", ())
            if isinstance(turn["content"], list)
            for part in turn["content"]
        )
        for part, image in zip(
            (each for each in parts if "image_url" in each), question.images, strict=False
        ):
            part["image_url"] = {"url": f"data:image/png;base64,{self.stored.image(image)}"}
        request["max_tokens"] = max(1, min(room, self.positions - len(question.prompt_ids)))
        return CheckedAnswer(
            replace(question, columns={}), CHAT if prompt.messages else COMPLETIONS, request, expected
        )


def write_check(check: ReplicaCheck, file: Path) -> int:
    """Returns the tokens of its longest request, with the answer."""
    file.write_text(json.dumps(asdict(check)))
    return max(len(each.question.prompt_ids) + int(each.request["max_tokens"]) for each in check.answers)
