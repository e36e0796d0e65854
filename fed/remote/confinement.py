"""Changes Flower, within one of its processes, where it has no setting for what we need.

Its control and runtime routes have no login, so they move from a port to a socket in a private folder. It takes
messages of any size and follows redirects, so both are stopped. It loses a message if a connection breaks at the wrong
moment, so a site repeats the request, and marks it for the server's proxy as a repeat.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch
from uuid import uuid4

import httpx
import uvicorn
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore

from fed.remote.addresses import ON_SOCKET
from fed.remote.processes import MOST_PART_BYTES, REQUEST_ID
from fed.utils.limits import MOST_MESSAGE_BYTES

# Besides the chunks of its bytes, a message has a few small records that wrap them.
MOST_PARTS = MOST_MESSAGE_BYTES // FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE + 8

Refuse = Callable[[str], Exception]  # given what the other machine sent, returns the error to raise


def replace(owner: object, name: str, new: object) -> None:
    """Replace an attribute for the life of the process. It fails if Flower has renamed it, so no guard is lost."""
    patch.object(owner, name, new).start()


def confine(socket: Path, refuse: Refuse) -> None:
    """Serve Flower's routes on `socket` alone, call them there, and hold messages to the limits."""
    _serve_on(socket)
    _call_on(socket, refuse)
    _limit_parts(refuse)


def _serve_on(socket: Path) -> None:
    configure = uvicorn.Config.__init__

    def on_socket(config: uvicorn.Config, *arguments: Any, **options: Any) -> None:
        options["uds"] = str(socket)
        configure(config, *arguments, **options)

    replace(uvicorn.Config, "__init__", on_socket)


def _call_on(socket: Path, refuse: Refuse) -> None:
    class Client(httpx.Client):
        def __init__(self, verify: Any = True, **options: Any) -> None:
            mounts = {f"all://{ON_SOCKET}": httpx.HTTPTransport(verify, uds=str(socket))}
            super().__init__(verify=verify, mounts=mounts, headers={"accept-encoding": "identity"}, **options)
            self._unanswered: dict[int, str] = {}  # the id of each request that Flower will repeat, by its hash

        def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
            if request.url.netloc.decode() == ON_SOCKET:
                return super().send(request, **options)
            content = hash((request.url.path, request.content))
            request.headers[REQUEST_ID] = self._unanswered.setdefault(content, uuid4().hex)
            try:
                # A redirect would let the server aim a site at any address in the site's own network.
                response = _read_within_limit(super().send(request, stream=True, follow_redirects=False), refuse)
            except httpx.TransportError as error:
                if re.search("EOF|timed out", str(error)):  # Flower gives up on any error whose text mentions SSL
                    raise httpx.ReadError("the connection broke", request=request) from error
                raise
            self._unanswered.pop(content, None)
            return response

    replace(httpx, "Client", Client)


def _read_within_limit(response: httpx.Response, refuse: Refuse) -> httpx.Response:
    """The response with its body read as it came, since a compressed one could unpack to any size."""
    body = bytearray()
    try:
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > MOST_PART_BYTES:
                raise refuse(f"a part of a message past the limit of {MOST_PART_BYTES:,} bytes")
    finally:
        response.close()
    response.headers.pop("content-encoding", None)
    return httpx.Response(response.status_code, headers=response.headers, content=bytes(body), request=response.request)


def _limit_parts(refuse: Refuse) -> None:
    """A message lists its parts before they travel, so one that is too long is refused at once."""
    preregister = InMemoryObjectStore.preregister

    def within_limit(store: InMemoryObjectStore, run_id: int, object_tree: ObjectTree) -> list[str]:
        if sum(1 for _ in iterate_object_tree(object_tree)) > MOST_PARTS:
            raise refuse(f"a message past the limit of {MOST_MESSAGE_BYTES:,} bytes")
        return preregister(store, run_id, object_tree)

    replace(InMemoryObjectStore, "preregister", within_limit)
