"""Sends one request to an OpenAI-compatible server, and says what kind of failure it met."""

import os
import re
from contextlib import suppress
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from trainer.errors import BadInput, Problem
from trainer.inference.scoring.judge import prompts
from trainer.runs.folder import parse_json
from trainer.spec.judge import KEY, Judge

CONNECT_SECONDS, REPLY_SECONDS = 10, 300
REPLY_TOKENS = 4096  # with any reasoning
QUOTED_CHARACTERS = 200
# The parameters that not every model takes, each with the words by which a refusal names it.
OPTIONAL = {
    "temperature": "temperature",
    "max_completion_tokens": "max_completion_tokens|max_tokens|maximum context length",
    "response_format": "response_format|json_schema",
}


class JudgeRefused(BadInput):
    """The error of a judge whose key, model or address is wrong, which no waiting would mend."""


class Rejected(Exception):
    """A server's refusal of one request, which it may or may not give to all others too."""

    def __init__(self, problem: Problem, parameters: frozenset[str] = frozenset()) -> None:
        self.problem, self.parameters = problem, parameters


class Outage(Exception):
    """A failure that may pass."""

    def __init__(self, why: str, pause: float = 0, *, reached: bool = True, own_fault: bool = False) -> None:
        """`pause` is the wait that the server asks for. With `own_fault`, the request may be the cause."""
        self.why, self.pause, self.reached, self.own_fault = why, pause, reached, own_fault


class JudgeServer:
    """The chat completions endpoint of a judge. Threads may share it."""

    def __init__(self, spec: Judge, key: str | None = None) -> None:
        """Takes the key from the variable that `spec` names, unless it is given."""
        self.spec, self._key = spec, _checked_key(spec, key)
        self.left_out = frozenset[str]()
        """Those of the optional parameters that the server has refused."""
        self._session = requests.Session()
        self._session.mount(spec.url, HTTPAdapter(pool_maxsize=spec.parallel))
        self._session.trust_env = not spec.is_on_loopback  # which no proxy could reach

    def complete(self, request: prompts.JudgeRequest) -> str:
        """Returns the text of the reply. Raises Rejected or Outage."""
        options = {
            "temperature": 0,
            "max_completion_tokens": REPLY_TOKENS,
            "response_format": request.response_format(),
        }
        options = {name: value for name, value in options.items() if name not in self.left_out}
        reply = self._post({"model": self.spec.model, "messages": request.messages(), **options})
        content = parse_json(reply.content) or {}
        match reply.status_code, content:
            case 200, {"choices": [{"message": dict(message)}, *_]}:
                return text if isinstance(text := message.get("content"), str) else ""
        raise self._failure(reply, content, list(options))

    def probe(self) -> None:
        """Tells a request's fault from the server's, and learns which parameters the server refuses."""
        while True:
            try:
                self.complete(prompts.probe(self.spec.rubric))
                return
            except Rejected as rejected:
                if not rejected.parameters:
                    raise JudgeRefused(rejected.problem) from None
                self.left_out |= rejected.parameters

    def _post(self, body: dict[str, Any]) -> requests.Response:
        """The library's own messages aren't shown, since they may hold a proxy's password."""
        url, timeout = f"{self.spec.url}/chat/completions", (CONNECT_SECONDS, REPLY_SECONDS)
        try:
            return self._session.post(url, json=body, auth=self._sign, timeout=timeout, allow_redirects=False)
        except requests.ReadTimeout:
            raise Outage(f"gave no reply in {REPLY_SECONDS} s", own_fault=True) from None
        except requests.exceptions.SSLError:
            raise Outage("has no TLS with a certificate that is trusted here", reached=False) from None
        except requests.RequestException:
            raise Outage("can't be reached", reached=False) from None

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Is also used without a key, or requests would send a password from ~/.netrc."""
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _failure(self, reply: requests.Response, content: dict[str, Any], sent: list[str]) -> Exception:
        status, secret = reply.status_code, self.spec.secret
        error = content.get("error", content)
        error = error if isinstance(error, dict) else {"message": error}
        said = str(error.get("message") or error.get("detail") or "")
        answered = f"answered {status}{self._quoted(said)}"

        def rejected(message: str, key: str = "") -> Rejected:
            return Rejected(Problem(f"{self.spec.host} {message}", f"{KEY}.{key}" if key else KEY))

        if status in (401, 403):  # Such a reply may quote a part of the key.
            fix = (
                f"correct the value of {secret}, or its rights" if secret else "name the secret with its key"
            )
            return rejected(f"refused access with {status}; {fix}", "secret")
        if status == 402 or "insufficient_quota" in (error.get("code"), error.get("type")):
            return rejected("says that the account's quota is used up; add credit, or raise its limit")
        if status in (408, 409, 429) or (status >= 500 and status != 501):
            return Outage(answered, _asked_pause(reply), own_fault=status in (500, 504))
        if 300 <= status < 400:
            return rejected("redirects, and rows and keys follow no redirect; give the final address", "url")
        named = frozenset(name for name in sent if re.search(OPTIONAL[name], f"{error.get('param')} {said}"))
        if status in (400, 422) and named:
            return Rejected(rejected(answered).problem, named)
        if status in (400, 404) and (error.get("code") == "model_not_found" or self.spec.model in said):
            return rejected(f"{answered}; name a model that it serves", "model")
        if status in (400, 413, 422):
            return rejected(f"{answered}; correct the model, the rubric or the secret")
        return rejected(f"{answered}, and no chat completion; give its base URL, such as .../v1", "url")

    def _quoted(self, said: str) -> str:
        """Leaves out each word that has the key's start or end, as a masked key does."""
        ends = (self._key[:6], self._key[-4:]) if self._key else ()
        words = ("..." if any(end in word for end in ends) else word for word in said.split())
        text = "".join(filter(str.isprintable, " ".join(words)))[:QUOTED_CHARACTERS]
        return f" ({text})" if text else ""


def _checked_key(spec: Judge, key: str | None) -> str | None:
    if not spec.secret:
        return None
    key = (key or os.environ.get(spec.secret, "")).strip()
    if not re.fullmatch(r"[!-~]+", key):
        fault = "holds spaces or other characters that no API key has" if key else "has no value"
        fix = f"export the key (on a cluster: `tunestack secret set {spec.secret}`)"
        raise JudgeRefused(Problem(f"{spec.secret} {fault}; {fix}", f"{KEY}.secret"))
    return key


def _asked_pause(reply: requests.Response) -> float:
    with suppress(InvalidHeader, OverflowError, ValueError):
        return Retry().parse_retry_after(reply.headers.get("Retry-After", ""))
    return 0
