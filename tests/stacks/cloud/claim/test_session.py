"""The agent in a process of this machine. tests/e2e/test_claim.py has it in a pod."""

import io
import random
import subprocess
import sys
from pathlib import Path

import pytest

from stacks.cloud.claim import agent
from stacks.cloud.claim.session import ClaimSession
from stacks.cloud.errors import CloudError

CONTENT = random.Random(0).randbytes(2 * agent.CHUNK_BYTES + 5)


@pytest.fixture
def process(tmp_path):
    command = [sys.executable, "-S", "-c", Path(agent.__file__).read_text(), tmp_path / "claim"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process
        process.kill()


def session(process, sending=bytes, answers=None):
    def send(data):
        process.stdin.write(sending(data))
        process.stdin.flush()

    return ClaimSession("results", answers or process.stdout, send)


@pytest.fixture
def local(tmp_path):
    (tmp_path / "local").write_bytes(CONTENT)
    return tmp_path / "local"


def test_a_file_goes_there_and_back(process, local):
    claim, path, copy, end = session(process), "runs/x/1/run.json", io.BytesIO(), io.BytesIO()
    assert (claim.runs(), claim.sizes("runs"), claim.age(path)) == (set(), {}, None)
    assert not claim.holds(path, local) and not claim.read(path, copy)
    claim.write(path, local)
    assert claim.holds(path, local) and claim.read(path, copy) and claim.read(path, end, last=7)
    assert (copy.getvalue(), end.getvalue()) == (CONTENT, CONTENT[-7:])
    assert (claim.runs(), claim.sizes("runs/x")) == ({"x/1"}, {"1/run.json": len(CONTENT)})
    assert -1 < claim.age(path) < 60


def test_a_file_that_is_damaged_on_its_way_there_is_not_kept(process, local):
    claim = session(process, lambda data: data.replace(CONTENT[:16], bytes(16)))
    with pytest.raises(CloudError, match="arrived damaged"):
        claim.write("inputs/file", local)
    assert claim.sizes("") == {}


def test_a_claim_that_cannot_be_written_to_is_named_and_can_still_be_read(process, local):
    claim = session(process)
    claim.write("inputs", local)
    with pytest.raises(CloudError, match=r"can't write to the claim results: .*inputs: File exists"):
        claim.write("inputs/file", local)
    assert claim.holds("inputs", local)


@pytest.mark.parametrize(
    ("answers", "message"),
    [(b'{"bytes": 2}\nab{"result": "0"}\n', "arrived damaged"), (b'{"bytes": 9}\nab', "broke off")],
)
def test_a_damaged_or_broken_answer_is_never_taken_for_the_file(process, answers, message):
    with pytest.raises(CloudError, match=message):
        session(process, answers=io.BytesIO(answers)).read("file", io.BytesIO())
