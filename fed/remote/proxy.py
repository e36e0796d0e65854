"""A reverse proxy on the port that sites connect to.

Anyone who can reach a SuperLink can start runs and register keys. So it listens on a private socket, and this proxy
forwards just the requests that a site needs. The SuperLink hands each message over only once, so a site that repeats a
request after a broken connection gets the first answer again.
"""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Event, Thread

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fed.remote.addresses import ON_SOCKET, address
from fed.remote.credentials import ServerKeys
from fed.remote.processes import MOST_PART_BYTES, REQUEST_ID
from fed.utils.errors import UserError

_FLEET = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "get-run",
    "get-fab",
    "push-object",
    "pull-object",
    "confirm-message-received",
)
_SAFE_TO_REPEAT = "pull-object", "send-node-heartbeat"  # the first has large answers, and every heartbeat must arrive
_WITHOUT_KEYS = "register-node", "unregister-node"
_OF_ONE_HOP = {"host", "connection", "content-length", "content-encoding", "transfer-encoding", "date", "server"}
_RETRY = 503  # "Service Unavailable": a SuperNode that gets this status waits and tries again
_MOST_KEPT = 10_000  # answers, which at one poll in 3 s is five minutes' worth for 100 sites


def listening(host: str, port: int) -> socket.socket:
    """A listening socket for the sites, on IPv4 or IPv6 as `host` requires. Raises UserError if it cannot be bound."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"cannot listen on {address(host, port)} ({error}); change --listen or --port") from error


@contextmanager
def proxy(port: socket.socket, routes_socket: Path, keys: ServerKeys | None) -> Iterator[Event]:
    """Forward the sites' requests from `port` to the SuperLink. They get status 503 until the yielded event is set."""
    is_open = Event()
    verify = ssl.create_default_context(cafile=keys.certificate) if keys else True
    link = httpx.AsyncClient(
        base_url=f"{'https' if keys else 'http'}://{ON_SOCKET}",
        transport=httpx.AsyncHTTPTransport(verify, uds=str(routes_socket)),
        timeout=60,
        trust_env=False,
    )

    kept: dict[str, asyncio.Task[Response]] = {}

    async def ask(path: str, request: Request, body: bytes) -> Response:
        """The SuperLink's answer. It holds no reference to the request, whose body may be large."""
        headers = [pair for pair in request.headers.raw if pair[0].decode() not in _OF_ONE_HOP]
        try:
            reply = await link.post(path, content=body, headers=headers)
        except httpx.TransportError:
            return Response(status_code=_RETRY)
        passed = {name: value for name, value in reply.headers.items() if name not in _OF_ONE_HOP}
        return Response(reply.content, reply.status_code, passed)

    async def ask_once(name: str, path: str, request: Request, body: bytes) -> Response:
        """The answer that the request with this id has had already, or else a new one."""
        kept[name] = task = kept.get(name) or asyncio.create_task(ask(path, request, body))
        response = await asyncio.shield(task)
        if response.status_code != 200:
            kept.pop(name, None)
        elif len(kept) > _MOST_KEPT:
            del kept[next(iter(kept))]
        return response

    async def forward(path: str, request: Request) -> Response:
        if not is_open.is_set():
            return Response(status_code=_RETRY)
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MOST_PART_BYTES:
                    return Response(status_code=413)
        except ClientDisconnect:
            return Response(status_code=_RETRY)
        if (name := request.headers.get(REQUEST_ID)) and not path.endswith(_SAFE_TO_REPEAT):
            return await ask_once(name, path, request, bytes(body))
        return await ask(path, request, bytes(body))

    async def state(request: Request) -> Response:
        return Response(status_code=204 if is_open.is_set() else _RETRY)

    paths = [f"/v1/fleet/{name}" for name in (_FLEET if keys else _FLEET + _WITHOUT_KEYS)]
    routes = [Route("/", state), *(Route(path, partial(forward, path), methods=["POST"]) for path in paths)]
    config = uvicorn.Config(
        Starlette(routes=routes),
        ssl_certfile=keys.certificate if keys else None,
        ssl_keyfile=keys.private_key if keys else None,
        log_level="critical",
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    thread = Thread(target=server.run, args=([port],), daemon=True)
    thread.start()
    try:
        yield is_open
    finally:
        server.should_exit = True
        thread.join()
