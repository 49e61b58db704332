"""Pinning changes only the pin's own text, in a file as people really write it."""

import random

import pytest
import yaml

from trainer.errors import BadInput
from tunestack.results.promote.editing import with_keys

PIN, OLD = "x/1a@0123456789ab", "x/2b@ba9876543210"
BLOCK = "serve", "router"


def edited(text, encoding="utf-8", **keys):
    return with_keys(text.encode(encoding), "dev.yaml", BLOCK, keys or {"model": PIN}).decode(encoding)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            f"serve:\n  router:  # the shop's\n    model: '{OLD}'  # Tuesday's\n    replicas: 2\n",
            f"serve:\n  router:  # the shop's\n    model: {PIN}  # Tuesday's\n    replicas: 2\n",
        ),
        (
            "region: x  # near\n\n# the end",
            f"region: x  # near\nserve:\n  router:\n    model: {PIN}\n\n# the end",
        ),
        ("region: x", f"region: x\nserve:\n  router:\n    model: {PIN}"),
        ("serve:  # none yet\nregion: x\n", f"serve:  # none yet\n  router:\n    model: {PIN}\nregion: x\n"),
        ("serve: {}\n", f"serve: {{router: {{model: {PIN}}}}}\n"),
        ("serve: {router: {pool: l4,}}\n", f"serve: {{router: {{pool: l4, model: {PIN}}}}}\n"),
        (
            "serve:\n  router:\n    model:\n    pool: a\n",
            f"serve:\n  router:\n    model: {PIN}\n    pool: a\n",
        ),
        (
            "serve:\n    other:\n        clients:\n        - shop\nregion: x\n",
            f"serve:\n    other:\n        clients:\n        - shop\n"
            f"    router:\n      model: {PIN}\nregion: x\n",
        ),
        ("a: |\n  text\n\n", f"a: |\n  text\n\nserve:\n  router:\n    model: {PIN}\n"),
    ],
)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_rest_of_the_file_stays_byte_for_byte(before, after, encoding, newline):
    newline = newline if "\n" in before else "\n"
    assert edited(before.replace("\n", newline), encoding) == after.replace("\n", newline)


def test_an_entry_that_another_shares_is_left_alone():
    with pytest.raises(BadInput, match=r"serve\.router: is shared through an anchor"):
        edited(f"serve:\n  router: &both {{model: {OLD}}}\n  other: *both\n")


@pytest.mark.parametrize("seed", range(60))
def test_any_layout_keeps_its_values_and_its_comments(seed):
    draw = random.Random(seed)
    entries = [{}, {"pool": "l4"}, {"model": OLD, "clients": ["a", "b"]}, {"clients": ["é"], "pool": "t4"}]
    servers = {
        name: draw.choice(entries).copy() for name in draw.sample(["a", "router", "z"], draw.randrange(4))
    }
    keys = [("serve", servers), ("pools", {"l4": {"gpu": "l4"}}), ("secrets", ["A"]), ("region", "x")]
    values = yaml.safe_load(repr(dict(draw.sample(keys, draw.randrange(1, 5)))))
    style = {"default_flow_style": draw.choice([None, False, True]), "indent": draw.choice([2, 4])}
    lines = yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=40, **style).splitlines()
    text = "".join(
        line + draw.choice(["\n", f"  # {index}\n", f"\n# {index}\n", "\n\n"])
        for index, line in enumerate(lines)
    )
    result = edited(text, model=PIN, pool="l4")
    entry = values.setdefault("serve", {}).setdefault("router", {})
    entry |= {"model": PIN, "pool": "l4"}
    assert yaml.safe_load(result) == values
    remaining = iter(result)
    assert all(letter in remaining for letter in text.replace(OLD, "").replace("t4", ""))
