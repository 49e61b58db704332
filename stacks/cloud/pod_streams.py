"""Opens a WebSocket to a pod through the API server, for an exec or a port-forward."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import websocket
from kubernetes import client
from kubernetes.stream.ws_client import PortForward, create_websocket

from stacks.cloud.errors import CloudError


def open_stream(api: client.ApiClient, namespace: str, pod: str, action: str) -> websocket.WebSocket:
    """`action` is the subresource, with its query."""
    settings = api.configuration
    url = f"{settings.host}/api/v1/namespaces/{namespace}/pods/{pod}/{action}"
    headers = {name.lower(): value for name, value in api.default_headers.items()}
    headers |= {entry["key"]: entry["value"] for entry in settings.auth_settings().values()}
    stream: websocket.WebSocket = create_websocket(settings, url.replace("http", "ws", 1), headers)
    return stream


@contextmanager
def forwarded(api: client.ApiClient, namespace: str, pod: str, port: int) -> Iterator[HTTPConnection]:
    """Yields a connection to the pod's port, which no other program of this machine can reach."""
    try:
        stream = open_stream(api, namespace, pod, f"portforward?ports={port}")
    except (websocket.WebSocketException, OSError) as error:
        status = getattr(error, "status_code", None)
        why = (
            "you need the right to use pods/portforward"
            if status == 403
            else f"it failed with {status or error}"
        )
        raise CloudError(f"can't forward a port of {pod}: {why}", status) from None
    with closing(PortForward(stream, [port])) as forward, closing(HTTPConnection(pod, port)) as connection:
        connection.sock = forward.socket(port)
        yield connection
