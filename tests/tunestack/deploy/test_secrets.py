import io

import pytest

from stacks.cloud.secrets import MOST_BYTES, read_value
from trainer.errors import BadInput


def piped(monkeypatch, content):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    return read_value("HF_TOKEN")


@pytest.mark.parametrize("content", [b"hf_a b", b"hf_a b\n", b"\xef\xbb\xbfhf_a b\r\n"])
def test_a_value_is_the_same_however_its_file_was_saved(monkeypatch, content):
    assert piped(monkeypatch, content) == b"hf_a b"


@pytest.mark.parametrize("content", [b"", b"\n", "hf_a".encode("utf-16"), b"x" * (MOST_BYTES + 1)], ids=len)
def test_what_cannot_be_a_variable_is_refused(monkeypatch, content):
    with pytest.raises(BadInput, match="HF_TOKEN"):
        piped(monkeypatch, content)
