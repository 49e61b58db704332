"""Reads the webhook's URL from Secret Manager. As a volume, a secret that fails would stop the supervisor."""

import base64
import json
import os
from typing import Any
from urllib.request import Request

from trainer import variables
from trainer.runs import webhook

# The variables that move these are those of Google's own clients, and of its Terraform provider.
METADATA_HOST = "metadata.google.internal"
ENDPOINT = "https://secretmanager.googleapis.com/v1/"
TOKEN_PATH = "computeMetadata/v1/instance/service-accounts/default/token"


def url() -> str:
    host = os.environ.get("GCE_METADATA_HOST", METADATA_HOST)
    endpoint = os.environ.get("GOOGLE_SECRET_MANAGER_CUSTOM_ENDPOINT", ENDPOINT)
    try:
        token = _get(f"http://{host}/{TOKEN_PATH}", {"Metadata-Flavor": "Google"}, proxies=False)
        signed = {"Authorization": f"Bearer {token['access_token']}"}
        version = _get(f"{endpoint}{os.environ[variables.NOTIFY_VERSION]}:access", signed)
    except OSError as error:
        raise webhook.NoUrl(f"its secret can't be read ({webhook.cause_of(error)})") from None
    return base64.b64decode(version["payload"]["data"]).decode(errors="replace")


def _get(address: str, headers: dict[str, str], *, proxies: bool = True) -> Any:
    client = webhook.opener(proxies=proxies)
    with client.open(Request(address, headers=headers), timeout=webhook.TIMEOUT_SECONDS) as answer:
        return json.load(answer)
