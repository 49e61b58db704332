"""The ways in which a row may give its images, and what is refused."""

import base64
import hashlib
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.fixtures.images import png, save_seeing
from tests.fixtures.trl_templates import trl_tokenizer
from trainer.datasets.images import RowImage
from trainer.errors import BadInput
from trainer.local.preview import view
from trainer.tokenize.image_encoder import HASHES

pytestmark = pytest.mark.models

RED, BLUE = png("red"), png("blue")
URL = f"data:image/png;base64,{base64.b64encode(RED).decode()}"
ASKED = {"question": "What?", "answer": "red"}
TEXT = {"type": "text", "text": "What?"}


def turns(*parts, answer="red"):
    content = [{"type": "text", "text": answer}] if isinstance(answer, str) else answer
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": content}]}


@pytest.fixture
def prepare(bench, small_tokenizer):
    save_seeing(bench.folder / "seeing", small_tokenizer, "qwen3_vl", weights=False)
    bench.file("data/in here/red.png", RED)
    bench.file("data/blue.png", BLUE)
    return lambda rows, name="data/rows.jsonl", **keys: bench.prepare(
        rows, name, **{"family": "seeing"} | keys
    )


def test_every_way_to_give_an_image_makes_the_same_row(prepare):
    rows = [
        ASKED | {"image": "in here/red.png"},
        ASKED | {"Images": [".\\in here\\red.png"]},
        ASKED | {"images": [URL]},
        {"question": "<image>What?", "answer": "red", "images": [URL]},
        turns({"type": "image"}, TEXT) | {"images": ["in here/red.png"]},
        turns({"type": "image", "image": "in here/red.png"}, TEXT),
        turns({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, TEXT),
        turns({"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}}, TEXT),
    ]
    table = pa.Table.from_pylist(
        [turns({"type": "image", "text": None}, TEXT) | {"images": [{"bytes": RED, "path": "x"}]}]
    )
    pq.write_table(table, parquet := io.BytesIO())
    sheet = (
        '\ufeffPhoto;Question;Answer\r\n"[""in here/red.png""]";What?;red\r\nin here/red.png ;What?;red\r\n'
    )
    results = [
        prepare(rows),
        prepare(parquet.getvalue(), "data/rows.parquet"),
        prepare(sheet, "data/rows.csv", columns={"images": "Photo"}),
    ]
    first, *others = (row for result in results for row in result.prepared.train)
    assert others == [first] * 10 and first[HASHES] == [hashlib.sha256(RED).hexdigest()]
    assert "<|vision_start|><|image_pad|><|vision_end|>What?" in results[0].texts[0]
    assert results[0].trained[0] == ["red<|im_end|>"] and "data.train: 8 images" in results[0].log


def test_a_row_is_cut_between_its_images_and_shown_in_short(prepare, bench):
    bench.file("data/large.png", png("green", (96, 96)))
    first, second = (
        turns({"type": "image", "path": name}, TEXT)["messages"] for name in ("large.png", "blue.png")
    )
    rows = [{"messages": first + second}]
    whole = prepare(rows)
    assert whole.trained == [["red<|im_end|>"] * 2]
    shown = view(whole.prepared, whole.tokenizer, 1, []).plain
    assert "tokens, 2 images" in shown and "<|image_pad|>(x9)" in shown
    (row,), (cut,) = (
        whole.prepared.train,
        prepare(rows, max_length=len(whole.prepared.train[0]["labels"]) - 8).prepared.train,
    )
    assert cut[HASHES] == row[HASHES][:1] and cut["input_ids"].count(whole.tokenizer.image_token_id) == 9


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (ASKED | {"image": "green.png"}, "'green.png' doesn't exist"),
        (ASKED | {"image": "../outside.png"}, "wouldn't travel with the data"),
        (ASKED | {"image": "cut.png"}, "'cut.png' can't be read"),
        (ASKED | {"image": "data:image/png;base64,AAAA"}, "it is no PNG"),
        (ASKED | {"image": "http://127.0.0.1:9/red.png"}, "is a URL, and nothing is downloaded"),
        (turns({"type": "image"}, TEXT), r"a place for 1 image\(s\), and its column has 0"),
        (turns(TEXT, answer=[{"type": "image", "image": URL}]), "outside the user's turns"),
        ({"question": "<|image_pad|>?", "answer": "red"}, r"has 0 image\(s\), but the template's text has 1"),
        ({"text": "red", "image": URL}, "list it in data.ignore_columns"),
    ],
)
def test_a_wrong_image_is_named_with_its_row(prepare, bench, row, words):
    bench.file("outside.png", RED)
    bench.file("data/cut.png", RED[:60])
    with pytest.raises(BadInput, match=rf"^error: data/rows.jsonl:1: .*{words}.*$"):
        prepare([row, ASKED | {"image": "blue.png"}])


def test_images_for_a_model_or_a_task_without_eyes_are_named_with_their_row(prepare):
    with pytest.raises(BadInput, match=r"rows.jsonl:2: has an image, but '.*gpt2' takes none"):
        prepare([ASKED, ASKED | {"image": URL}], family="gpt2")
    with pytest.raises(BadInput, match=r"rows.jsonl:1: has 'image', but only text"):
        prepare([ASKED | {"image": URL, "label": True}], task="kto")


def test_an_edited_image_gives_other_rows_but_not_to_a_run_under_way(prepare, bench):
    before = prepare([ASKED | {"image": "blue.png"}]).prepared
    inputs = torch.tensor(before.train["input_ids"][:]), before.train[HASHES][:]
    pixels = before.image_encoder.inputs(*inputs)["pixel_values"]
    bench.file("data/blue.png", png("navy", (50, 50)))
    assert torch.equal(before.image_encoder.inputs(*inputs)["pixel_values"], pixels)
    assert bench.prepare(family="seeing", train="data/rows.jsonl").prepared.fingerprint != before.fingerprint


def test_an_image_is_decoded_as_a_person_sees_it():
    def decoded(image, kind="PNG", **options):
        image.save(file := io.BytesIO(), kind, **options)
        return RowImage("x", file.getvalue()).decode()

    (turned := Image.Exif())[0x0112] = 6
    assert decoded(Image.new("RGB", (4, 2)), "JPEG", exif=turned).size == (2, 4)
    assert decoded(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert decoded(Image.new("I;16", (1, 1), 2**15)).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("name", ["idefics3", "smolvlm", "llava_next"])
def test_a_template_that_takes_only_parts_learns_to_take_text(bench, name):
    tokenizer = bench.prepare([ASKED], family=name).tokenizer
    as_text = tokenizer.apply_chat_template([{"role": "user", "content": "What?"}], tokenize=False)
    assert as_text == trl_tokenizer(name).apply_chat_template(turns(TEXT)["messages"][:1], tokenize=False)
