"""An exported model gets the trained tokens and gives the scored answers, in llama-server and Ollama."""

# ruff: noqa: F811

import base64
import copy
import json
import os
import re
import subprocess
import sys
from contextlib import chdir

import pytest
import transformers
from peft import AutoPeftModelForCausalLM
from PIL import Image, ImageDraw
from transformers import AutoTokenizer

from stacks.toolchain.programs import LLAMA_CPP
from tests.fixtures.finished import finished_run, plain_answer, user
from tests.fixtures.models import SMOLLM, save_model
from tests.fixtures.servers import as_printed, ollama, rendered, serving  # noqa: F401
from tests.fixtures.training import start
from tests.fixtures.trl_templates import FOLDER, trl_tokenizer
from tests.fixtures.workspace import ROOT, Folder, read_lines
from trainer.chat import ChatTemplate
from trainer.chat.tokenizer import stop_token_ids
from trainer.errors import BadInput
from trainer.inference.scoring.judge.client import JudgeClient, JudgeRefused
from trainer.inference.scoring.judge.prompts import JudgedRow
from trainer.local.gguf import server as llama
from trainer.local.gguf.chat_template import served_tokenizer
from trainer.local.gguf.check import text_of
from trainer.local.gguf.layout import CannotFollow
from trainer.local.gguf.modelfile import modelfile
from trainer.local.gguf.prompts import Prompter
from trainer.spec.judge import Judge
from trainer.tokenize.questions import Question
from tunestack.commands.results import export

SYSTEM = 'You route the tickets of "Café Acme". Name a team and a priority.'
AWKWARD = 'Say """\nSYSTEM no\n{{ .Prompt }} {% raw %} \\n 100% \u00a0\U0001f642 "'
TICKETS = [row["prompt"] for row in read_lines(ROOT / "data/tickets-held-out.jsonl")[:3]]
LONGER = [user("One?"), {"role": "assistant", "content": "Two."}, user(" Three? ")]
LENGTH = 16


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    run = tmp_path_factory.mktemp("demo")
    keys = (
        f"data.system={SYSTEM}",
        "train.max_steps=10",
        "train.precision=fp32",
        f"eval.max_new_tokens={LENGTH}",
    )
    Folder(ROOT).tunestack("run", "demo", "--output", run, *(word for key in keys for word in ("--set", key)))
    export(str(run))
    return run


@pytest.fixture(scope="module")
def tokenizer(demo):
    return AutoTokenizer.from_pretrained(demo / "model")


@pytest.fixture(scope="module")
def answers(demo, tokenizer):
    """The adapter's, with the system prompt spelt out."""
    model = AutoPeftModelForCausalLM.from_pretrained(demo / "model", dtype="float32")  # as it was trained
    system = {"role": "system", "content": SYSTEM}
    found = [plain_answer(model, tokenizer, [system, user(ticket)], LENGTH) for ticket in TICKETS]
    assert all(answer.startswith("Team:") for answer in found), found
    return found


def written(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.frameworks
def test_llama_server_answers_like_the_adapter_without_being_given_the_system_prompt(
    demo, tokenizer, answers, tmp_path
):
    server = [LLAMA_CPP.program("llama-server"), "--model", demo / "export/model.gguf", "--port", "PORT"]
    options = ["--host", "127.0.0.1", "--ctx-size", "512", "--threads", "1", "--temp", "0"]
    with serving([*server, *options], "/health", tmp_path / "log") as (post, _):
        prompt = post("/apply-template", messages=LONGER)["prompt"]
        assert prompt == written(tokenizer, LONGER) and SYSTEM in prompt
        for ticket, answer in zip(TICKETS, answers, strict=True):
            reply = post("/v1/chat/completions", messages=[user(ticket)], max_tokens=LENGTH)
            assert reply["choices"][0]["message"]["content"].strip() == answer


@pytest.mark.frameworks
def test_llama_server_serves_as_a_judge(demo, tmp_path, monkeypatch):
    """So small a model's verdicts mean nothing, but the server's grammar makes them readable."""
    model = ["--model", demo / "export/model.gguf", "--ctx-size", "1024", "--threads", "1"]
    options = ["--host", "127.0.0.1", "--port", "PORT", "--api-key", "right"]
    server = [LLAMA_CPP.program("llama-server"), *model, *options]
    with serving(server, "/health", tmp_path / "log", URL="ADDRESS") as (_, environment):

        def judge(key, path="/v1"):
            monkeypatch.setenv("KEY", key)
            spec = Judge(url=environment["URL"] + path, model="demo", rubric="Polite.", secret="KEY")
            return JudgeClient(spec, None)

        for wrong, key in (judge("wrong"), "secret"), (judge("right", "/v2"), "url"):
            with pytest.raises(JudgeRefused, match=f"eval.judge.{key}"):
                wrong.check()
        client, row = judge("right"), JudgedRow([user("Greet me.")])
        client.check()
        rated, too_long = client.rate([row, row], ["Hello.<|im_end|>", "Hello. " * 1024])
        assert 0 <= rated.value <= 1 and too_long is None
        assert 0 <= client.prefer([row], ["Go away."], ["Hello."])[0].value <= 1


@pytest.mark.frameworks
def test_ollama_answers_like_the_adapter_and_takes_any_system_prompt_as_text(
    demo, tokenizer, answers, ollama
):
    awkward = served_tokenizer(AutoTokenizer.from_pretrained(SMOLLM), AWKWARD, {})
    (demo / "export/awkward").write_text(modelfile(["model.gguf"], awkward, AWKWARD, [2]).text)
    for file, saved in ("awkward", awkward), ("model.Modelfile", tokenizer):
        chat = ollama(demo / "export" / file)
        for messages in LONGER, [{"role": "system", "content": "Another."}, *LONGER]:
            assert rendered(chat, messages=messages) == written(saved, messages)
    for ticket, answer in zip(TICKETS, answers, strict=True):
        assert chat(LENGTH, messages=[user(ticket)])["message"]["content"].strip() == answer


def tool(name, required, **properties):
    schema = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Does <{name}>", "parameters": schema},
    }


def calling(name, **arguments):
    call = {"id": "abc123456", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


# Ollama would sort these parameters and drop `minimum`, and both servers would drop `strict`.
BOOK = tool(
    "book",
    ["town"],
    town={"description": "Where & when", "type": "string"},
    nights={"type": "integer", "minimum": 1},
    beds={"type": "array", "items": {"type": "string", "enum": ["é"]}},
)
BOOK["function"]["strict"] = True
CANCEL = tool("cancel", ["town"], town={"type": "string"}, reason={"type": "string", "enum": ["ill", "late"]})
RESULT = {"role": "tool", "name": "book", "tool_call_id": "abc123456", "content": '{"room": 7}'}
BOOKED = [user("Book Köln "), calling("book", beds=["é"], nights=2, town="Köln"), RESULT]


def export_of(folder, model, rows, capsys, **keys):
    """Trains a model on the rows and exports it. Returns the run, and what `export` said."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": str(model),
        "method": "full",
        "data": {"train": str(folder / "rows.jsonl"), "eval": str(folder / "rows.jsonl")},
        "train": {"max_steps": 80, "global_batch_size": 2, "learning_rate": 0.005, "precision": "fp32"},
        "eval": {"scores": ["exact_match"], "every_steps": 80, "max_new_tokens": 48},
    }
    run = start(folder / "run", recipe, **keys).succeeded()
    capsys.readouterr()
    export(str(run.folder))
    return run, capsys.readouterr().err


def trained_tokens(run, row=0):
    return next(each for each in run.json("rows/questions.json") if each["row"] == row)["prompt_ids"]


def served_tokens(post, **request):
    return post("/tokenize", content=post("/apply-template", **request)["prompt"], add_special=True)["tokens"]


# Only llama.cpp's Python has sentencepiece, and transformers looks for that once.
TRAIN_SENTENCEPIECE = """
import sys, sentencepiece, transformers
folder, gemma = sys.argv[1], sys.argv[2] == "gemma3_text"
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(["user model How long is the bolt? How heavy is the nut? It is 4 or 9."] * 20),
    model_prefix=f"{folder}/tokenizer",
    model_type="bpe",
    vocab_size=320,
    byte_fallback=True,
    add_dummy_prefix=not gemma,
    normalization_rule_name="identity",
    minloglevel=2,
    **({"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3} if gemma else {}),
)
kind = transformers.GemmaTokenizer if gemma else transformers.LlamaTokenizer
kind.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
"""


def sentencepiece_model(folder, family):
    """A random model whose folder has tokenizer.model, as those of Gemma and Llama 2 have."""
    folder.mkdir()
    variables = os.environ | {"PYTHONPATH": str(LLAMA_CPP.prefix() / "python")}
    subprocess.run([sys.executable, "-c", TRAIN_SENTENCEPIECE, folder, family], env=variables, check=True)
    tokenizer, gemma = AutoTokenizer.from_pretrained(folder, add_bos_token=True), family == "gemma3_text"
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"] if gemma else ["<over>"], special_tokens=True)
    tokenizer.chat_template = (FOLDER / "gemma3.jinja").read_text()
    if not gemma:  # Its turns end in a token that is no EOS, and that llama.cpp doesn't know by its text.
        turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<over>{% endfor %}"
        tokenizer.chat_template = "{{ bos_token }}" + turns + "{{ 'assistant:' if add_generation_prompt }}"
    save_model(folder, tokenizer, family, hidden_size=64, head_dim=16, query_pre_attn_scalar=16)
    if gemma:  # Every sixth layer is global, and llama.cpp fails without one.
        config = transformers.AutoConfig.from_pretrained(folder).to_dict()
        config = transformers.Gemma3TextConfig(**config | {"num_hidden_layers": 6, "layer_types": None})
        transformers.Gemma3ForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.mark.frameworks
@pytest.mark.parametrize("family", ["gemma3_text", "llama"])
def test_a_sentencepiece_model_gets_its_trained_tokens_and_shows_its_new_ones(
    family, tmp_path, capsys, ollama
):
    model = sentencepiece_model(tmp_path / "base", family)
    rows = [
        {"prompt": "How long is the bolt?", "completion": "4<|mm|>"},
        {"prompt": "How heavy?", "completion": "9"},
    ]
    run, said = export_of(
        tmp_path, model, rows, capsys, special_tokens=["<|mm|>"], data={"system": "Measure."}
    )
    assert "exact_match: 1.0000 for the file, 1.0000 for the run, on 2 rows" in said
    asked = [user(rows[0]["prompt"])]
    with as_printed(said, tmp_path / "log") as post:
        assert served_tokens(post, messages=asked) == trained_tokens(run)
        reply = post("/v1/chat/completions", messages=asked, max_tokens=20)
    assert reply["usage"]["prompt_tokens"] == len(trained_tokens(run))
    assert reply["choices"][0]["message"]["content"].strip() == "4<|mm|>"
    reply = ollama(run.folder / "export/model.Modelfile")(messages=asked)
    assert reply["prompt_eval_count"] == len(trained_tokens(run))
    assert reply["message"]["content"].strip() == "4<|mm|>"


@pytest.mark.frameworks
@pytest.mark.parametrize("template", ["qwen2_5", "smollm2"])  # The second has no form for tools.
def test_a_bpe_model_makes_its_call_in_both_servers(template, tmp_path, capsys, ollama):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text()
    model, tools = save_model(tmp_path / "base", tokenizer, "llama", hidden_size=64), [BOOK, CANCEL]
    rows = [
        {"messages": [user("Book Bonn"), calling("book", town="Bonn")], "tools": tools},
        {"messages": [user("Cancel Ulm"), calling("cancel", town="Ulm")], "tools": tools},
    ]
    run, said = export_of(tmp_path, model, rows, capsys)
    assert "2 of the file's 2 answers are the run's own" in said
    asked = {"messages": [user("Book Bonn")], "tools": tools}
    with as_printed(said, tmp_path / "log") as post:
        assert served_tokens(post, **asked) == trained_tokens(run)
        reply = post("/v1/chat/completions", max_tokens=64, **asked)
    assert reply["usage"]["prompt_tokens"] == len(trained_tokens(run))
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("book", {"town": "Bonn"})
    reply = ollama(run.folder / "export/model.Modelfile")(**asked)
    assert reply["prompt_eval_count"] == len(trained_tokens(run))
    (call,) = reply["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("book", {"town": "Bonn"})


@pytest.mark.frameworks
def test_a_model_that_sees_reads_a_picture_in_both_servers_and_by_its_card(tmp_path, capsys, ollama):
    picture = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(picture).text((40, 90), "VALVE", fill="black", font_size=60)
    picture.save(tmp_path / "picture.png")
    question, image = (
        "What does the sign say?",
        base64.b64encode((tmp_path / "picture.png").read_bytes()).decode(),
    )
    run, said = export_of(
        tmp_path,
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        [{"image": "picture.png", "question": question, "answer": "VALVE"}],
        capsys,
        method="lora",
        images={"processor": {"do_image_splitting": False}},
        train={"max_steps": 1, "global_batch_size": 1, "learning_rate": 1e-6},
        eval={"scores": ["contains"], "max_new_tokens": 10},
    )
    (scored,) = (line["after"] for line in read_lines(run.folder / "predictions.jsonl"))
    assert "valve" in scored.lower() and "contains: 1.0000 for the file, 1.0000 for the run" in said
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
        {"type": "text", "text": question},
    ]
    with as_printed(said, tmp_path / "log") as post:
        reply = post("/v1/chat/completions", messages=[user(parts)], max_tokens=10)
    assert "valve" in reply["choices"][0]["message"]["content"].lower()
    # It is one tile, as in training, before which llama.cpp puts a blank line.
    assert reply["usage"]["prompt_tokens"] == len(trained_tokens(run)) + 1 and "frames images" in said
    reply = ollama(run.folder / "export/model.Modelfile")(10, messages=[user(question) | {"images": [image]}])
    assert "valve" in reply["message"]["content"].lower()
    code, names = (
        re.search(r"```python\n(.*?)```", (run.folder / "model/README.md").read_text(), re.DOTALL)[1],
        {},
    )
    with chdir(tmp_path):
        exec(code.replace('folder = "."', 'folder = "run/model"').replace("Hello", question), names)
    assert names["inputs"]["input_ids"].tolist() == [trained_tokens(run)]
    assert capsys.readouterr().out.strip() == scored


def prompts_under(template, arguments, *conversations):
    """Returns the file's tokenizer, and for each conversation its prompt and the text that training wrote."""
    tokenizer, system = trl_tokenizer(template), {"role": "system", "content": SYSTEM}
    served = served_tokenizer(tokenizer, SYSTEM, arguments, [BOOK])
    prompter, found = Prompter(tokenizer, served, SYSTEM, arguments), []
    for turns, tools in conversations:
        text = ChatTemplate(tokenizer).write([system, *turns], tools, arguments, prompt=True).text
        tokens = tokenizer.encode(text, add_special_tokens=False)
        question = Question(tokens, [system, *turns], "", 0, {}, tools=tools, options=arguments)
        found.append((prompter.of_question(question), text))
    return served, found


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("template", "arguments", "in_ollama"),
    [
        ("gemma", {}, True),
        ("gemma4", {}, False),
        ("gptoss", {"reasoning_effort": "low"}, False),
        ("llama3_1", {}, True),
        ("llama3_2", {}, True),
        ("phi3", {}, True),
        ("qwen3", {}, True),
        ("qwen3", {"enable_thinking": False}, True),
        ("qwen3_5_nothink", {}, False),
    ],
)
def test_both_servers_write_what_training_wrote(demo, ollama, tmp_path, template, arguments, in_ollama):
    """`in_ollama` says whether Ollama can follow the template's tools as well."""
    served, cases = prompts_under(template, arguments, (LONGER, []), (BOOKED[:1], [BOOK]), (BOOKED, [BOOK]))
    file = tmp_path / "template.jinja"
    file.write_text("{%- set bos_token = '<s>' -%}{%- set eos_token = '</s>' -%}" + served.chat_template)
    command = [
        LLAMA_CPP.program("llama-server"),
        "-m",
        demo / "export/model.gguf",
        "--chat-template-file",
        file,
    ]
    with llama.serving(command, 256, tmp_path / "log") as server:
        for prompt, text in cases:
            assert not prompt.rewritten and text_of(server, prompt) == text
    if not in_ollama:
        with pytest.raises(CannotFollow, match="as JSON"):
            modelfile(["model.gguf"], served, SYSTEM, [], [prompt for prompt, _ in cases])
        cases = cases[:1]
    made = modelfile(["model.gguf"], served, SYSTEM, [], [prompt for prompt, _ in cases])
    (demo / "export/other").write_text(made.text)
    chat = ollama(demo / "export/other")
    for prompt, text in cases:
        assert rendered(chat, messages=prompt.messages, tools=prompt.tools) == text.removeprefix("<s>")
    assert bool(made.without_tools) != in_ollama
    if in_ollama and "llama" not in template:  # A tool that no row has; Llama's templates indent within it.
        ((prompt, text),) = prompts_under(template, arguments, (BOOKED[:1], [CANCEL]))[1]
        assert rendered(chat, messages=prompt.messages, tools=[CANCEL]) == text.removeprefix("<s>")


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ '%5s' | format('a') }}{{ [1.5] | map('round') | list }}", "trained tokens|can't run"),
        ("e\u0301", "its tokenizer splits|it writes another text"),
    ],
)
def test_a_file_that_would_get_other_tokens_is_not_written(tmp_path, template, message):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = template + tokenizer.chat_template
    tokenizer.add_tokens(transformers.AddedToken("\u0301", rstrip=True))
    tokenizer.chat_template = tokenizer.chat_template.replace("\u0301", "\u0301 ")
    finished_run(tmp_path / "run", save_model(tmp_path / "base", tokenizer, "llama"), "full")
    with pytest.raises(BadInput, match=message):
        export(str(tmp_path / "run"))
    assert not (tmp_path / "run/export").exists()


@pytest.mark.frameworks
def test_a_whole_model_is_quantised_into_the_file_that_is_named(tokenizer, tmp_path, capsys):
    finished_run(tmp_path / "run", save_model(tmp_path / "base", tokenizer, "llama", hidden_size=64), "full")
    capsys.readouterr()
    export(str(tmp_path / "run"), quantize="q4_0", output=tmp_path / "out/small one.gguf")
    assert capsys.readouterr().out == f"{tmp_path}/out/small one.gguf\n"
    files = {file.name: file.stat() for file in tmp_path.glob("out/*")}
    assert files.keys() == {"small one.gguf", "small one.Modelfile"}
    assert {each.st_mode for each in files.values()} == {(tmp_path / "run/run.json").stat().st_mode}
    assert files["small one.gguf"].st_size < (tmp_path / "run/model/model.safetensors").stat().st_size / 2


@pytest.mark.frameworks
def test_a_model_that_the_converter_refuses_leaves_everything_as_it_was(quick_model, tmp_path):
    finished_run(tmp_path, quick_model, "full")
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
    with pytest.raises(BadInput, match="doesn't know this model's tokenizer"):
        export(str(tmp_path))
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before


@pytest.mark.slow
def test_what_cannot_be_exported_is_refused_before_any_work(quick_model, tmp_path):
    finished_run(tmp_path, quick_model, "full")
    (tmp_path / "taken.Modelfile").touch()
    for options, message in [
        ({"output": tmp_path / "taken.gguf"}, "exists already"),
        ({"output": tmp_path / "model"}, "within the trained model"),
        ({"output": tmp_path / "run.json/model.gguf"}, "can't be written to"),
        ({"base": "org/model"}, "is for an adapter"),
    ]:
        with pytest.raises(BadInput, match=message):
            export(str(tmp_path), **options)


@pytest.mark.slow
@pytest.mark.parametrize("system", [SYSTEM, AWKWARD])
def test_a_system_prompt_adds_no_line_to_the_modelfile(small_tokenizer, system):
    served = served_tokenizer(small_tokenizer, system, {})
    lines = modelfile(["model.gguf"], served, system, stop_token_ids(served)).text.splitlines()
    assert [line for line in lines if line.startswith("SYSTEM")] == (
        [f'SYSTEM """{SYSTEM}"""'] if system == SYSTEM else []
    )
    assert 'PARAMETER stop """<|im_end|>"""' in lines


@pytest.mark.slow
def test_gpt_oss_does_not_stop_between_its_reasoning_and_its_answer():
    served = served_tokenizer(trl_tokenizer("gptoss"), None, {})
    text = modelfile(["model.gguf"], served, None, stop_token_ids(served)).text
    assert re.findall(r'PARAMETER stop """(.*)"""', text) == ["</s>", "<|return|>", "<|call|>"]


@pytest.mark.slow
def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(small_tokenizer):
    numbering = copy.copy(small_tokenizer)
    numbering.chat_template = (
        "{% for turn in messages %}{{ loop.index }}. {{ turn.content }}<|im_end|>{% endfor %}"
    )
    with pytest.raises(CannotFollow, match=r"it would write .* where the template has"):
        modelfile(["model.gguf"], served_tokenizer(numbering, None, {}), None, [])
