"""`doctor` asks a run's judge with the environment's key, and not with the caller's."""

# ruff: noqa: F811

from stacks.cloud import secrets
from stacks.cloud.apis import APIS
from tests.fixtures.google import PROJECT
from tests.fixtures.judge import KEY, OVERLOADED, SECRET, judge  # noqa: F401
from trainer.spec.judge import Judge
from tunestack.plan.doctor import examine


def test_a_judge_that_refuses_the_runs_key_stops_the_deploy(doctor, google, workspace, judge, monkeypatch):
    monkeypatch.setattr(examine, "SECONDS", 120)
    google.enable(*APIS)
    environment = {"project": PROJECT, "region": "us-central1", "pools": {"p": {"gpu": "l4"}}}
    workspace.write("environments/dev.yaml", environment | {"secrets": [SECRET]})
    workspace.experiment(environments=["dev"], task="grpo", rewards=["judge"], eval={"judge": judge.block})
    monkeypatch.setattr(Judge, "is_on_loopback", False)
    assert "only a pod can ask a private address" in doctor()[0] and judge.bodies == []

    monkeypatch.setattr(Judge, "is_private", False)
    monkeypatch.setattr(Judge, "exposes_key", False)
    assert f"{SECRET} has no value yet" in doctor()[0]
    secret = f"projects/{PROJECT}/secrets/tunestack-dev-{SECRET}"
    google.resources[f"secret_manager/{secret}"] = {"name": secret}
    secrets.store(workspace.target(), SECRET, b"sk-of-another")
    [line] = doctor(code=2)
    assert line.startswith("failed judge wise-1 at") and "401" in line and "sk-of" not in line
    secrets.store(workspace.target(), SECRET, KEY.encode())
    assert doctor() == []
    judge.before_all = lambda _: OVERLOADED
    assert doctor()[0].startswith("warning judge wise-1 at")
