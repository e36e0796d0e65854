"""Flower's own client and store, as confined, against a small server on loopback."""

import gc
import gzip
import itertools
import socket
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import UnixStreamServer
from threading import Thread
from unittest.mock import patch

import httpx
import pytest
from flwr.proto.message_pb2 import ObjectTree, PullObjectRequest, PullObjectResponse
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supernode.fleet_http_client import FleetHttpClient

from fed import UserError
from fed.remote.confinement import confine
from fed.remote.proxy import listening, proxy


@pytest.fixture(autouse=True)
def confined(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    confine(tmp_path / "routes", UserError)
    yield
    patch.stopall()


def pull(body, status=200, **headers):
    """Flower's reading of this response. The server answers any path but the first with an empty message."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(status if self.path.endswith("pull-object") else 200)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with FleetHttpClient(f"http://127.0.0.1:{server.server_port}") as client:
                return client.PullObject(PullObjectRequest())
        finally:
            server.shutdown()


def test_a_site_reads_a_whole_chunk_and_no_more():
    def response(size):
        return PullObjectResponse(object_content=bytes(size)).SerializeToString()

    assert len(pull(response(5 * 2**20 + 100)).object_content) == 5 * 2**20 + 100
    with pytest.raises(UserError, match="past the limit of 5,300,000"):
        pull(response(5_300_001))
    with pytest.raises(ValueError, match="Invalid protobuf"):
        pull(gzip.compress(response(10**7)), **{"content-encoding": "gzip"})


def test_a_site_follows_no_redirect():
    with pytest.raises(httpx.HTTPStatusError, match="307"):
        pull(b"", 307, location="/elsewhere")


def test_a_message_of_more_than_two_gigabytes_is_refused_before_it_travels():
    def message(gigabytes):
        chunks = [ObjectTree(object_id=f"{number:064x}") for number in range(4 + int(gigabytes * 1e9 / (5 * 2**20)))]
        return ObjectTree(object_id="f" * 64, children=chunks)

    store = ObjectStoreFactory().store()
    assert len(store.preregister(1, message(2))) == 386
    with pytest.raises(UserError, match="past the limit of 2,000,000,000"):
        store.preregister(1, message(2.1))


def test_a_connection_that_breaks_in_the_handshake_gives_an_error_that_flower_retries():
    def hang_up():
        with listener.accept()[0] as connection:
            connection.recv(65536)

    with socket.create_server(("127.0.0.1", 0)) as listener, httpx.Client() as client:
        Thread(target=hang_up, daemon=True).start()
        with pytest.raises(httpx.ReadError, match=r"^the connection broke$") as raised:
            client.get(f"https://127.0.0.1:{listener.getsockname()[1]}")
    assert "SSL" in str(raised.value.__cause__)


@pytest.fixture
def site(tmp_path):
    """A site's client. Through our proxy, it reaches a SuperLink that numbers its answers."""
    numbers = itertools.count(1)

    class Counting(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b"%d" % next(numbers))

    with (
        UnixStreamServer(str(tmp_path / "link"), Counting) as link,
        listening("127.0.0.1", 0) as port,
        proxy(port, tmp_path / "link", None) as is_open,
        httpx.Client(base_url=f"http://127.0.0.1:{port.getsockname()[1]}/v1/fleet") as client,
    ):
        Thread(target=link.serve_forever, args=(0.01,), daemon=True).start()
        is_open.set()
        yield client
        link.shutdown()


@pytest.mark.parametrize(("route", "answers"), [("pull-messages", [1, 2]), ("send-node-heartbeat", [2, 3])])
def test_a_lost_answer_is_given_again_but_every_heartbeat_arrives(site, route, answers):
    breaking = patch.object(httpx.Response, "iter_raw", side_effect=httpx.ReadError("reset"))
    with breaking, pytest.raises(httpx.ReadError):
        site.post(route)
    assert [int(site.post(route).content) for _ in answers] == answers


def test_the_proxy_keeps_no_upload(site):
    tracemalloc.start()
    try:
        for number in range(20):
            site.post("push-object", content=bytes([number]) * 10**6)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 8 * 10**6
    finally:
        tracemalloc.stop()
