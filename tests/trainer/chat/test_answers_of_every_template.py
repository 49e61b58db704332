"""Under any template, a trained turn, as a model's output, stops at its end and parses to its message."""

import random
from itertools import groupby

import pytest
from trl.chat_template_utils import add_response_schema, parse_response

from tests.fixtures.trl_templates import NAMES, trl_tokenizer
from trainer.chat.parser import ResponseParser
from trainer.chat.tokenizer import _usable
from trainer.datasets.rows import BrokenRow
from trainer.datasets.schemas import ExampleBuilder
from trainer.errors import BadInput
from trainer.inference.scoring.scores import Scorer
from trainer.spec.data import Columns
from trainer.tokenize.encoding import Encoder
from trainer.tokenize.questions import questions_of

pytestmark = pytest.mark.slow

TEXTS = (
    "billing",
    "Two lines,\nwith f(x), g(y) and <b>tags</b>.",
    '{"name": "Åsa", "n": [1]}',
    "[1] It's 3 < 4",
)
VALUES = {
    "city": ["Oslo", "75001", "true", 'it\'s "far", (really)', "  def f():\n    return {}\n", "a\\nb", ""],
    "from": [3, -0.5, False],
    "stops": [["a", "b, c"], [], {"deep": {"er": [1, True, "x=y"]}}],
}
TOOLS = [
    {"name": name, "description": "Plans.", "parameters": {"type": "object", "properties": {}}}
    for name in ("plan_trip", "get-time")
]


def conversation(draw, thinks, calls, aside):
    """A question, calls with their results, an answer, and then a second question and answer."""

    def turn(content="", **more):
        why = {"reasoning_content": f"Let me see.\n\nIt is {draw.random()}."} if thinks else {}
        return {"role": "assistant", "content": content, **why, **more}

    made, results = [], []
    for number, tool in enumerate(draw.sample(TOOLS, calls)):
        arguments = {key: draw.choice(VALUES[key]) for key in draw.sample(list(VALUES), draw.randint(0, 3))}
        function = {"name": tool["name"], "arguments": arguments}
        made.append({"id": f"call0000{number}", "type": "function", "function": function})
        results.append(
            {"role": "tool", "tool_call_id": made[-1]["id"], "name": tool["name"], "content": "ok"}
        )
    calling = [turn("One moment." if aside else "", tool_calls=made), *results] if calls else []
    ask = {"role": "user", "content": "Well?"}
    return [ask, *calling, turn(draw.choice(TEXTS)), ask, turn(draw.choice(TEXTS))]


def trained_turns(messages, encoder):
    """Returns the example, and the tokens before each trained turn with those that it teaches."""
    record = {"messages": messages, "tools": TOOLS if any("tool_calls" in m for m in messages) else None}
    (example,) = ExampleBuilder("sft", Columns()).examples(record)
    row, _ = encoder.encode(example, record)
    runs = groupby(enumerate(row["labels"]), lambda label: label[1] != -100)
    runs = [list(run) for trained, run in runs if trained]
    return example, [(row["input_ids"][: run[0][0]], [label for _, label in run]) for run in runs]


def functions(calls):
    return [call["function"] for call in calls]


@pytest.mark.parametrize("name", NAMES)
def test_a_trained_turn_stops_at_its_end_and_parses_to_its_message(name, monkeypatch):
    tokenizer, draw = trl_tokenizer(name), random.Random(name)
    _usable(tokenizer)
    encoder, parser = Encoder(tokenizer, "sft", 2**14), ResponseParser(tokenizer)
    # Each scorer would probe the template again.
    monkeypatch.setattr("trainer.inference.scoring.scores.ResponseParser", lambda _: parser)
    for thinks, calls, aside in (0, 0, 0), (1, 0, 0), (0, 2, 0), (1, 1, 0), (0, 1, 1):
        messages = conversation(draw, thinks, calls, aside)
        try:
            example, turns = trained_turns(messages, encoder)
        except BrokenRow:
            assert aside  # A few templates have no place for text beside a call.
            continue
        for _, taught in turns:
            assert [token in parser.stop_ids for token in taught] == [False] * (len(taught) - 1) + [True]

        questions = questions_of(example, {}, encoder, parser)
        assert [question.misreading for question in questions] == [None] * len(questions)
        outputs = [taught for _, taught in turns[: len(questions) - 1] + turns[-1:]]
        scored = Scorer(["exact_match"], questions, tokenizer).score(outputs)
        *calling, last = scored.answers
        assert scored.values["exact_match"] == [1] * len(questions), tokenizer.decode(outputs)
        found = [call for answer in calling for call in answer.tool_calls]
        assert functions(found) == functions(messages[1].get("tool_calls", ()))
        assert {answer.content for answer in calling} <= {messages[1]["content"], ""}
        assert (last.content, last.reasoning) == (
            messages[-1]["content"],
            messages[-1].get("reasoning_content", ""),
        )

        for end in range(0, len(outputs[-1]), 3):
            streamed = parser.so_far(turns[-1][0], outputs[-1][:end])
            assert last.content.startswith(streamed.content)
        if thinks and calls:  # As the last turn, a call keeps its reasoning.
            example, ((_, taught),) = trained_turns(messages[:2], encoder)
            (question,) = questions_of(example, {}, encoder, parser)
            (answer,) = Scorer([], [question], tokenizer).score([taught]).answers
            assert (answer.reasoning, answer.content) == (messages[1]["reasoning_content"], "")
            assert functions(answer.tool_calls) == functions(messages[1]["tool_calls"])


CALL = {"type": "function", "function": {"name": "plan_trip", "arguments": {"city": "Oslo"}}}
CALLING = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
OWN_SYNTAX = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "CALL {{ c.function.name }} WITH {{ c.function.arguments | tojson }};{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def ask(tokenizer, messages=CALLING):
    encoder = Encoder(tokenizer, "sft", 2**14)
    example, ((_, taught),) = trained_turns(messages, encoder)
    return questions_of(example, {}, encoder, ResponseParser(tokenizer)), taught


def test_calls_in_an_unknown_syntax_are_read_by_the_tokenizers_own_parser_or_else_their_scores_are_refused():
    tokenizer = trl_tokenizer("laguna")
    tokenizer.chat_template = OWN_SYNTAX
    with pytest.raises(BadInput, match=r"held-out row 1.*its tool calls can't be read back"):
        Scorer(["json"], ask(tokenizer)[0], tokenizer)

    call = {"open_pattern": r"CALL (?P<name>\S+) WITH ", "close": ";", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "<assistant>", "fields": {"tool_calls": call}}
    questions, taught = ask(tokenizer)
    assert Scorer(["json"], questions, tokenizer).score([taught]).values == {"json": [1]}


@pytest.mark.parametrize(
    "name", ["gptoss", "gemma4", "glm4moe", "qwen3", "qwen3_6", "llama3_2", "deepseekv3"]
)
def test_a_call_is_read_as_trl_reads_it(name):
    tokenizer = add_response_schema(trl_tokenizer(name))
    (question,), taught = ask(tokenizer)
    (answer,) = Scorer([], [question], tokenizer).score([taught]).answers
    assert answer.tool_calls == parse_response(tokenizer, taught, question.prompt_ids)["tool_calls"] == [CALL]


@pytest.mark.parametrize(
    ("name", "output", "value"),
    [
        ("qwen3", '<tool_call>{"arguments": {"city":"Oslo"}, "name": "plan_trip"}</tool_call>', 1),
        ("qwen3", '<tool_call>{"name": "plan_trip", "arguments": {"city": "Bergen"}}</tool_call>', 0),
        ("qwen3", '<tool_call>{"name": "get-time", "arguments": {"city": "Oslo"}}</tool_call>', 0),
        ("qwen3", '<think><tool_call>{"name": "plan_trip", "arguments": {"city": "Oslo"}}</tool_call>', 0),
        ("qwen3", '<tool_call>{"name": "plan_trip", "arguments": {"city": "Oslo"}}</tool_call>' * 2, 0),
        ("qwen3", '<tool_call>{"name": "plan_trip", "arguments": {"city": </tool_call>', 0),
        ("qwen3", "plan_trip city Oslo", 0),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.plan_trip <|constrain|>json<|message|>{"city":"Oslo"}',
            1,
        ),
    ],
)
def test_each_score_judges_a_call_by_its_name_and_arguments(name, output, value):
    tokenizer, scores = trl_tokenizer(name), ["exact_match", "contains", "number", "json", "rouge_l"]
    ids = [*tokenizer.encode(output, add_special_tokens=False), tokenizer.eos_token_id]
    assert Scorer(scores, ask(tokenizer)[0], tokenizer).score([ids]).values == {s: [value] for s in scores}
