"""Defines the `eval.judge` block: the server whose model rates answers, and its rubric."""

import hashlib
import json
import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from trainer.spec.data import Text
from trainer.spec.section import Section

JUDGE = "judge"  # its name as a score and as a reward, and that of the run's folder of its verdicts
KEY = "eval.judge"
PRIVATE_DOMAINS = ".svc", ".local", ".internal", ".localhost"
_URL = re.compile(r"https?://([\w-]{1,63}(\.[\w-]{1,63})*|\[[0-9a-fA-F:.]+\])(:\d{1,5})?(/[!-~]*)?", re.ASCII)


def _is_a_base_url(url: str) -> str:
    """No message repeats it, since it may hold a key."""
    if re.search(r"[?#]|//[^/]*@", url):
        raise ValueError("takes no user, password or query; put the API key in a secret, and name that")
    with suppress(ValueError):
        if _URL.fullmatch(url) and urlsplit(url).port != 0:
            return url.rstrip("/").removesuffix("/chat/completions")
    raise ValueError("must be a server's base URL, such as https://HOST/v1")


def _names_a_variable(name: str) -> str:
    """Capitals keep out most keys that are written here by mistake."""
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,127}", name):
        raise ValueError("must be a secret's name in capitals, such as JUDGE_API_KEY, and never its value")
    return name


def _says_something(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty; fill it in")
    return text


class Judge(Section):
    """The `eval.judge` block: a model behind an OpenAI-compatible server, which rates answers by a rubric."""

    url: Annotated[Text, AfterValidator(_is_a_base_url)]
    """The server's base URL, such as `https://HOST/v1`. Prompts, references and answers are sent there."""
    model: Annotated[Text, AfterValidator(_says_something)]
    """Its name on that server."""
    rubric: Annotated[Text, AfterValidator(_says_something)]
    """What makes an answer good."""
    secret: Annotated[Text, AfterValidator(_names_a_variable)] | None = None
    """The name of the secret, or locally the variable, that holds its API key."""
    parallel: Annotated[int, Field(gt=0, le=256)] = 8
    """How many requests a rank has open at a time."""

    @model_validator(mode="after")
    def _key_is_not_exposed(self) -> Self:
        if self.exposes_key:
            fix = "use https, or within a cluster the name SERVICE.NAMESPACE.svc"
            raise ValueError(f"the key would cross the internet unencrypted; {fix}")
        return self

    @property
    def identity(self) -> str:
        """What decides its verdicts, as a run's id counts it. The server's address and key don't."""
        return f"{JUDGE}:{hashlib.sha256(json.dumps([self.model, self.rubric]).encode()).hexdigest()}"

    @property
    def host(self) -> str:
        """With its port, if the URL has one."""
        return urlsplit(self.url).netloc

    @property
    def in_words(self) -> str:
        return f"{self.model} at {self.host}"

    @property
    def is_on_loopback(self) -> bool:
        address = self._address
        return address.is_loopback or address.is_unspecified if address else self._name == "localhost"

    @property
    def is_private(self) -> bool:
        """Whether its name or address is one that only a machine, a cluster or a private network has."""
        if address := self._address:
            return not address.is_global
        return "." not in self._name or self._name.endswith(PRIVATE_DOMAINS)

    @property
    def exposes_key(self) -> bool:
        return bool(self.secret) and self.url.startswith("http:") and not self.is_private

    @property
    def _name(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def _address(self) -> IPv4Address | IPv6Address | None:
        with suppress(ValueError):
            return ip_address(self._name)
        return None
