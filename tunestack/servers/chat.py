"""Holds a conversation with a deployed server, through a port-forward to one of its ready replicas."""

import base64
import json
import mimetypes
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import connect
from stacks.cloud.pod_streams import forwarded
from stacks.config.target import Target
from stacks.workloads.serving.server import PORT
from trainer.errors import BadInput, Problem
from trainer.supervisor import objects
from tunestack.servers.live import LiveServer


@dataclass(frozen=True)
class ServedAnswer:
    """A server's answer, or as much of it as has arrived."""

    text: str = ""
    reasoning: str = ""
    cut_off: bool = False


@dataclass
class ServedConversation:
    """A chat with a server, with its turns so far. It asks as an app would, and adds no system prompt."""

    target: Target
    name: str
    new_tokens: int
    temperature: float
    history: list[dict[str, Any]] = field(default_factory=list)
    attached: list[dict[str, Any]] = field(default_factory=list)
    takes_images: bool = False
    """Only the server knows, and says so when it gets one."""
    is_chat: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_chat = objects.COMPLETES_TEXT not in self._replica()[1]["annotations"]

    def attach(self, file: Path) -> None:
        kind = mimetypes.guess_type(file)[0] or ""
        if not (self.is_chat and file.is_file() and kind.startswith("image/")):
            message = "is no image file" if self.is_chat else "this model takes no images"
            raise BadInput(Problem(message, file=str(file)))
        url = f"data:{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"
        self.attached.append({"type": "image_url", "image_url": {"url": url}})

    def answer(self, text: str, show: Callable[[ServedAnswer], None]) -> ServedAnswer:
        asked = {
            "role": "user",
            "content": [*self.attached, {"type": "text", "text": text}] if self.attached else text,
        }
        self.attached = []
        request = {
            "model": self.name,
            "max_tokens": self.new_tokens,
            "temperature": self.temperature,
            "stream": True,
        }
        request |= {"messages": [*self.history, asked]} if self.is_chat else {"prompt": text}
        answer, has_ended = ServedAnswer(), False
        for choice in self._choices("chat/completions" if self.is_chat else "completions", request):
            delta = choice.get("delta") or {"content": choice.get("text")}
            thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
            answer = ServedAnswer(
                (answer.text + (delta.get("content") or "")).lstrip(), answer.reasoning + thought
            )
            if reason := choice.get("finish_reason"):
                answer, has_ended = replace(answer, cut_off=reason == "length"), True
            show(answer)
        if not has_ended:
            raise CloudError(f"the answer of {self.name} broke off; `tunestack logs {self.name}` may say why")
        if self.is_chat:
            self.history += [asked, {"role": "assistant", "content": answer.text}]
        return answer

    def _replica(self) -> tuple[LiveServer, dict[str, Any]]:
        """Returns the server with a ready pod's metadata. It looks anew, as replicas come and go."""
        live = LiveServer.named(connect(self.target), self.name, self.target.name)
        if not live.ready:
            raise CloudError(
                f"{self.name} has no ready replica; `tunestack status --env {self.target.name}` says why"
            )
        return live, live.ready[-1].manifest["metadata"]

    def _choices(self, path: str, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
        live, pod = self._replica()
        try:
            with forwarded(live.cluster.api, pod["namespace"], pod["name"], PORT) as connection:
                connection.request(
                    "POST", f"/v1/{path}", json.dumps(request), {"Content-Type": "application/json"}
                )
                reply = connection.getresponse()
                if reply.status != 200:
                    said = "".join(filter(str.isprintable, reply.read(600).decode(errors="replace")))
                    message = f"{self.name} answered {reply.status}: {said}"
                    raise BadInput(message) if reply.status < 500 else CloudError(message)
                yield from (choice for event in _events(reply) for choice in event.get("choices", ()))
        except (HTTPException, ConnectionError) as error:
            raise CloudError(f"the connection to {pod['name']} failed ({error}); try again") from None


def _events(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))
