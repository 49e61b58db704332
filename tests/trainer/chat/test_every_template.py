"""After any template, each piece of a row is there, in order and trained as meant, or the row is refused."""

import json
import random
import re
from itertools import groupby

import pytest

from tests.fixtures.trl_templates import NAMES, trl_tokenizer
from trainer.chat import TemplateRefusal
from trainer.datasets.rows import BrokenRow
from trainer.datasets.schemas import ExampleBuilder
from trainer.spec.data import Columns
from trainer.tokenize.encoding import Encoder

ROWS_EACH = 5
TOOLS = [
    {
        "name": name,
        "description": f"Reads the {name}.",
        "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}},
    }
    for name in ("barometer", "anemometer", "hygrometer")
]
NEEDS_PARTS = re.compile("idefics|llava_next|smolvlm(?!_v2)")  # these write only content in typed parts


class Conversation:
    """A random row. Each piece is a word of its own, such as `said7`, and `trained` says how it is meant."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.messages, self.trained, self.turn_of, self.function_of = [], {}, {}, {}
        self.hard = False  # whether some template has no way to write it
        if self.chance(0.5):
            self.say("system")
        questions = self.random.randint(1, 3)
        for question in range(questions):
            if question and self.chance(0.2):
                self.say("system")
            self.say("user")
            if self.chance(0.4):
                self.call()
            self.answer(masked=question < questions - 1 and self.chance(0.5))

    @property
    def row(self):
        return {"messages": self.messages, "tools": TOOLS if self.function_of else None}

    def chance(self, share):
        return self.random.random() < share

    def word(self, kind, trained=False):
        word = f"{kind}{len(self.trained)}x"
        self.trained[word], self.turn_of[word] = trained, len(self.messages)
        return word

    def say(self, role):
        self.messages.append({"role": role, "content": self.word(role)})

    def assistant(self, masked, text):
        turn = {"role": "assistant", "content": ""}
        if self.chance(0.5):
            key = self.random.choice(["content", "reasoning_content", "thinking", "reasoning"])
            why = self.word("thought", not masked)
            turn[key] = f"<think>\n{why}\n</think>\n\n" if key == "content" else why
        if text:
            turn["content"] += self.word(text, not masked)
        return turn | self.random.choice([{"weight": 0}, {"train": False}]) if masked else turn

    def answer(self, masked):
        self.messages.append(self.assistant(masked, "said"))

    def call(self):
        masked, aside = self.chance(0.2), self.chance(0.25)
        turn, results = self.assistant(masked, aside and "aside"), []
        self.hard |= aside or masked
        for tool in self.random.sample(TOOLS, self.random.randint(1, 3)):
            word = self.word("argument", not masked)
            function = {"name": tool["name"], "arguments": json.dumps({"at": word})}
            turn.setdefault("tool_calls", []).append(
                {"id": word[8:], "type": "function", "function": function}
            )
            results.append((word, tool["name"]))
        self.messages.append(turn)
        self.random.shuffle(results)
        for argument, name in results:
            word = self.word("result")
            self.function_of[word] = name, argument
            self.messages.append({"role": "tool", "tool_call_id": argument[8:], "content": word})


def check(conversation, row, notes, tokenizer):
    runs = groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] != -100)
    runs = [(trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs]
    text = "".join(piece for _, piece in runs)
    learnt = " ".join(piece for trained, piece in runs if trained)
    last = len(conversation.messages) - 1
    for word, trained in conversation.trained.items():
        if word not in text:
            assert word.startswith(("thought", "aside")) and conversation.turn_of[word] < last, (word, text)
            assert any("earlier turn's reasoning is left out" in note for note in notes), (word, text)
        else:
            assert (word in learnt) == trained, (word, runs)
    assert row["labels"][-1] != -100

    def place(word):
        return text.index(word)

    spoken = [w for w in conversation.trained if w.startswith(("user", "said", "system"))]
    spoken = [word for word in spoken if conversation.turn_of[word] or not word.startswith("system")]
    assert sorted(spoken, key=place) == spoken, text
    results = sorted(conversation.function_of, key=place)
    for word in results:
        name, argument = conversation.function_of[word]
        assert place(argument) < place(word), text
        before = max(place(w) + len(w) for w in conversation.trained if w in text and place(w) < place(word))
        labels = re.findall(r"\w+ometer|unknown", text[before : place(word)])
        if labels:
            assert set(labels) == {name}, (word, text)
        elif not re.search(rf"\b{argument[8:]}\b|call0", text[before : place(word) + len(word) + 40]):
            order = sorted(results, key=lambda result: place(conversation.function_of[result][1]))
            assert order == results, text


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_template_keeps_all_of_a_row_or_the_row_is_refused_with_its_cause(name):
    tokenizer = trl_tokenizer(name)
    if NEEDS_PARTS.match(name):
        with pytest.raises(TemplateRefusal, match=r"doesn't write the content|attribute|indices"):
            Encoder(tokenizer, "sft", 2**14)
        return
    encoder = Encoder(tokenizer, "sft", 2**14)
    for number in range(ROWS_EACH):
        conversation = Conversation(f"{name} {number}")
        (example,) = ExampleBuilder("sft", Columns()).examples(conversation.row)
        try:
            row, _ = encoder.encode(example, conversation.row)
        except BrokenRow as refusal:
            assert conversation.hard, (refusal, conversation.messages)
            assert re.search(r"in turn \d+|both content and thinking", str(refusal))
        else:
            check(conversation, row, example.remarks.notes, tokenizer)
