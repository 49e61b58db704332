"""Models are promoted, served, refused, replaced and brought back, while OpenAI's client keeps asking."""

import json
import random
import threading
import time
from contextlib import contextmanager

import openai
import pytest
import yaml

from tests.e2e.real_site import DEPLOY, DOWN, UP
from tests.fixtures.cluster import eventually
from tests.fixtures.promotable import HELD_OUT, SECRET, answer_of, rivals  # noqa: F401
from tests.fixtures.workspace import read_lines
from trainer.spec.promoted import promoted_path

pytestmark = pytest.mark.e2e

POOL = {"cpus": 1.6, "memory_gb": 8, "max_nodes": 2, "usd_per_hour": 1}
FILE = "environments/dev.yaml"


def ready_endpoints(real):
    """What kube-proxy would send to, which these nodes don't have."""
    return [
        f"http://{endpoint['addresses'][0]}:{part['ports'][0]['port']}/v1"
        for part in real.get("endpointslices").values()
        if part["metadata"]["labels"]["kubernetes.io/service-name"] == "router"
        for endpoint in part["endpoints"] or ()
        if endpoint["conditions"]["ready"]
    ]


def ask(url, number):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120) as client:
        messages = [{"role": "user", "content": f"{SECRET} {number}"}]
        reply = client.chat.completions.create(model="router", messages=messages, max_tokens=48)
    return reply.choices[0].message.content


@contextmanager
def steady_load(real):
    """Yields the answers, or the failures, as they come. Like a proxy, it learns of endpoints late."""
    outcomes, stop = [], threading.Event()

    def keep_asking():
        while not stop.is_set():
            urls = ready_endpoints(real)
            for number in HELD_OUT[:4]:
                time.sleep(0.5)
                try:
                    outcomes.append(ask(random.choice(urls), number))
                except Exception as error:
                    outcomes.append(repr(error))

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        yield outcomes
    finally:
        stop.set()
        thread.join()


def test_a_name_is_served_by_one_model_after_another_and_never_by_a_bad_one(real, rivals, cdktf_cli):  # noqa: F811
    def promote(run):
        said = real.tunestack("promote", str(rivals[run]), "--to", "dev", "--as", "router").stdout
        return said.split()[0]

    def settled(code=0):
        shown = real.tunestack("status", "router", "--env", "dev", "--json", "--wait", code=code)
        [now] = json.loads(shown.stdout)
        return now

    def set_keys(**keys):
        environment = yaml.safe_load((real.root / FILE).read_text())
        environment["serve"]["router"] |= keys
        real.write(FILE, environment)

    real.environment(pools={"cpu": POOL})
    half = promote("half")
    first_file = (real.root / FILE).read_text()
    real.tunestack(*DEPLOY)
    assert settled()["serving"] == [half]
    [url], address = ready_endpoints(real), real.get("services")["router"]["spec"]["clusterIP"]
    for line in read_lines(rivals["half"] / "predictions.jsonl"):
        assert ask(url, line["prompt"].split()[-1]) == line["after"] == answer_of("half")
    chat = real.tunestack("chat", "router", "--env", "dev", "--prompt", f"{SECRET} 100")
    assert chat.stdout.strip() == answer_of("half")
    assert (
        "12 of 12 answers begin as the run's did" in real.tunestack("logs", "router", "--env", "dev").stdout
    )

    wrong = promote("wrong")
    assert f"{wrong} is worse than {half} beyond noise" in real.tunestack(*UP, code=2).stderr
    assert [each["metadata"]["generation"] for each in real.get("deployments").values()] == [1]

    right = promote("right")
    weights = real.machines.shared / promoted_path(right) / "run/model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with steady_load(real) as outcomes:
        assert f"It is **better** than `{half}`" in real.tunestack(*UP, "--no-doctor").stderr
        now = settled(code=1)
        assert now["serving"] == [half] and "model.safetensors of" in now["note"]
        real.supervise()
        eventually(lambda: len([name for name in real.get("pods") if name.startswith("router")]) == 1)
        assert set(outcomes) == {answer_of("half")}

        assert promote("right") == right  # which mends it
        set_keys(attempt=2)
        real.tunestack(*UP, "--no-doctor")
        assert settled()["serving"] == [right]
        eventually(lambda: outcomes[-4:] == [answer_of("right")] * 4)

        real.write(FILE, first_file)
        assert "has served here before" in real.tunestack(*UP, "--no-doctor").stderr
        assert settled()["serving"] == [half]
        eventually(lambda: outcomes[-4:] == [answer_of("half")] * 4)
    print(f"{len(outcomes)} requests")
    assert set(outcomes) == {answer_of("half"), answer_of("right")}
    assert real.get("services")["router"]["spec"]["clusterIP"] == address

    assert "the server router" in real.tunestack(*DOWN, "--if-idle").stdout
    assert "The server router will stop answering" in real.tunestack(*DOWN).stderr
    assert not real.get("deployments") and not real.get("services")
    assert (real.machines.shared / promoted_path(half) / "model.json").exists()
    [billed] = json.loads(real.tunestack("cost", "--env", "dev", "--json").stdout)["servers"]
    assert billed["usd"] == pytest.approx(billed["hours"] * POOL["usd_per_hour"], abs=1e-3) != 0
