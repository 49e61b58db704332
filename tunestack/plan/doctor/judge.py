"""Checks that a run's judge answers with the environment's own key, before any node is started."""

from collections.abc import Iterator

from stacks.cloud import secrets
from trainer.errors import BadInput
from trainer.spec.judge import Judge
from tunestack.plan.doctor.deploy import Deploy
from tunestack.plan.doctor.findings import Finding, failed_if


def name_of(spec: Judge) -> str:
    return f"judge {spec.in_words}" + (f" with {spec.secret}" if spec.secret else "")


def judge(deploy: Deploy, spec: Judge) -> Iterator[Finding]:
    """Only a refusal fails, since the pods may reach what this machine doesn't."""
    from trainer.local.judge import outage_of

    check, key = name_of(spec), b""
    if spec.is_private:  # From here, such a name may be another server's.
        yield Finding(check, "unknown", "only a pod can ask a private address, as it does when it starts")
        return
    if secret := spec.secret:
        key = deploy.once(secret, lambda: secrets.value(deploy.target, secret)) or b""
        if not key:
            yield Finding(check, "unknown", f"{secret} has no value yet")
            return
    try:
        outage = outage_of(spec, key.decode(errors="replace"))
    except BadInput as error:
        stops = any(each.run.experiment.eval.judge == spec for each in deploy.pending())
        yield Finding(check, failed_if(stops), str(error.problems[0]))
        return
    if outage:
        yield Finding(check, "warning", f"from here it {outage}", "check eval.judge.url, and the server")
    else:
        yield Finding(check, "passed", "it answers")
