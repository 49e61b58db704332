"""Checks that the runs' own token, not the caller's, may read a model on the hub."""

from collections.abc import Iterator

from stacks.cloud import secrets
from stacks.cloud.errors import CloudError
from stacks.config.target import HUB_TOKEN
from stacks.workloads.serving.server import Server
from stacks.workloads.workload import Workload
from trainer.location import Location
from trainer.sources.hub import TOKEN_FIX
from tunestack.plan.doctor.deploy import Deploy
from tunestack.plan.doctor.findings import Finding, failed_if

SECONDS = 5


def hub_model_of(workload: Workload) -> str | None:
    """Returns the run's hub model; None without one, or with hub settings of its own, such as a mirror."""
    run = workload.run
    own_settings = run.experiment.env_vars.keys() & {"HF_ENDPOINT", "HF_HOME", "HF_HUB_OFFLINE", HUB_TOKEN}
    model = Location.parse(run.experiment.model or "")
    if own_settings or model.text in run.inputs or not model.hub_model:
        return None
    return model.path or None


def base_of(server: Server) -> str | None:
    """Returns the hub model that a server's engine downloads, if it does."""
    adapter = server.model.adapter
    return "@".join(filter(None, [adapter.hub_id, adapter.revision])) if adapter and adapter.hub_id else None


def model(deploy: Deploy, name: str) -> Iterator[Finding]:
    check = f"model {name}"
    if not (refusal := _refusal(name, None)):
        yield Finding(check, "passed", "anyone may read it")
        return
    fix = TOKEN_FIX
    if HUB_TOKEN in deploy.environment.secrets:
        if not (token := deploy.once(HUB_TOKEN, lambda: secrets.value(deploy.target, HUB_TOKEN))):
            yield Finding(check, "unknown", f"{refusal}, and {HUB_TOKEN} has no value yet")
            return
        if not (refusal := _refusal(name, token.decode())):
            yield Finding(check, "passed", f"{HUB_TOKEN} may read it")
            return
        fix = f"check its name, and that {HUB_TOKEN} is valid and its account has accepted the model's terms"
    stops = name in [*map(hub_model_of, deploy.pending()), *map(base_of, deploy.servers)]
    yield Finding(check, failed_if(stops), refusal, fix)


def _refusal(name: str, token: str | None) -> str | None:
    import huggingface_hub as hub
    from huggingface_hub import errors

    hub_id, _, revision = name.partition("@")
    url = hub.hf_hub_url(hub_id, "config.json", revision=revision or None)
    try:
        hub.get_hf_file_metadata(url, token=token or False, timeout=SECONDS)
    except errors.RemoteEntryNotFoundError:  # An adapter has none, and only who may read it is told so.
        pass
    except errors.GatedRepoError:
        return "it is gated"
    except errors.RevisionNotFoundError:
        return "it has no such revision"
    except errors.RepositoryNotFoundError:
        return "it is private, or doesn't exist"
    except Exception as error:  # whatever the hub's HTTP library raises, whose words may quote the token
        raise CloudError(f"the hub gave no verdict ({type(error).__name__})") from None
    return None
