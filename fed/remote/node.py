"""A site's side of Flower: keeps a SuperNode running, and answers the messages that it receives."""

import logging
import operator
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Listener
from queue import Empty, SimpleQueue
from subprocess import Popen
from threading import Event, Thread

import httpx
import tenacity

from fed.remote.addresses import THIS_MACHINE
from fed.remote.credentials import SiteKey
from fed.remote.expiry import refuse_ended
from fed.remote.processes import REFUSAL, UNSENT, Flower
from fed.remote.status import Status, now
from fed.utils.errors import UserError

log = logging.getLogger(__name__)

# Flower counts a killed node as online for a minute and refuses its key meanwhile, so a site retries for longer.
REFUSAL_SECONDS = 75.0
_ACCEPTED_AFTER_SECONDS, _PAUSE_SECONDS, _LINGER_SECONDS = 45, 2, 20
_WATCH_SECONDS, _LAST_REPLY_SECONDS = 15, 120


@dataclass(frozen=True)
class Node:
    """A site's connection to the server, through a Flower SuperNode that is restarted whenever it exits.

    Args:
        flower: runs the SuperNode.
        server: the server's HOST:PORT.
        key: the site's name and credentials. With no private key, the node connects without TLS.
        status: gets the state of the connection.
    """

    flower: Flower
    server: str
    key: SiteKey
    status: Status

    def serve(
        self, answer: Callable[[bytes], bytes], is_finished: Callable[[], bool], has_failed: Callable[[], bool]
    ) -> None:
        """Pass each of the server's messages to `answer` until the site ends. Rejoin whenever the node drops out."""
        with self._calls() as calls:
            refused_since = None
            while True:
                if self._await_server():
                    refused_since = None
                started, is_admitted = time.monotonic(), Event()
                with self.running() as process, self._watching(is_admitted):
                    while process.poll() is None:
                        if _answer_one(calls, answer):
                            is_admitted.set()
                            self.status.note(connection="connected", last_contact=now())
                        if is_finished():
                            self.await_last_reply(process)
                        if is_finished() or has_failed():
                            _wait_until(self._trouble, _LINGER_SECONDS)  # stay online while the server reads the reply
                            return
                self.status.note(connection="dropped or refused by the server; joining again")
                self._raise_refusal()
                if is_admitted.is_set() or time.monotonic() - started > _ACCEPTED_AFTER_SECONDS:
                    log.info("Lost the server; joining again")
                    refused_since = None
                elif refused_since is None:
                    log.info(f"The server refused this site; trying for {REFUSAL_SECONDS:g} s, as after a crash")
                    refused_since = time.monotonic()
                elif started - refused_since > REFUSAL_SECONDS:
                    raise UserError(
                        f"the server at {self.server} refuses the site {self.key.site}: its key was revoked or "
                        f"renewed, or is in use, or this machine's clock is wrong; see {self.flower.log}"
                    )
                time.sleep(_PAUSE_SECONDS)

    @contextmanager
    def running(self) -> Iterator["Popen[bytes]"]:
        flags = ["--insecure"]
        if self.key.private_key:
            certificate, private_key = self.flower.home / "server.crt", self.flower.home / "site.key"
            certificate.write_text(self.key.certificate)
            private_key.write_text(self.key.private_key)
            flags = [f"--root-certificates={certificate}", f"--auth-supernode-private-key={private_key}"]
        flags += [f"--superlink={self.server}", "--isolation", "process"]
        with self.flower.running("flower-supernode", *flags) as process:
            yield process

    @contextmanager
    def _watching(self, is_admitted: Event) -> Iterator[None]:
        """Keep the status true between messages. A SuperNode that has lost its server tells nobody, and tries on."""
        is_over = Event()

        def watch() -> None:
            while not is_over.wait(_WATCH_SECONDS):
                if not self._trouble() and is_admitted.is_set():
                    self.status.note(connection="connected")

        self.status.note(connection="the server is up, and has sent nothing yet")
        Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _raise_refusal(self) -> None:
        """Raise UserError if the SuperNode has ended because it refused what the server sent."""
        if (file := self.flower.home / REFUSAL).exists():
            raise UserError(
                f"the server at {self.server} sent {file.read_text()}, which this site refuses; install the same "
                "release of fedprompt on both, and check --server"
            )

    @contextmanager
    def _calls(self) -> Iterator["SimpleQueue[Connection]"]:
        calls: SimpleQueue[Connection] = SimpleQueue()

        def accept() -> None:
            with suppress(OSError):
                while True:
                    calls.put(listener.accept())

        with Listener(str(self.flower.socket)) as listener:
            Thread(target=accept, daemon=True).start()
            yield calls

    def _await_server(self) -> bool:
        """Wait until the server is ready. Returns True if it was not ready at the first try."""
        reported: list[str] = []

        def is_up() -> bool:
            if trouble := self._trouble():
                self._refuse_if_hopeless(trouble)
                if [trouble] != reported[-1:]:
                    log.info(f"Waiting for the server at {self.server} ({trouble})")
                    reported.append(trouble)
            return not trouble

        tenacity.Retrying(retry=tenacity.retry_if_result(operator.not_), wait=tenacity.wait_fixed(1))(is_up)
        return bool(reported)

    def _refuse_if_hopeless(self, trouble: str) -> None:
        """Raise UserError for a TLS error that waiting cannot fix. Flower would silently retry it for ever."""
        if "CERTIFICATE_VERIFY_FAILED" in trouble:
            refuse_ended(self.key.end())
            raise UserError(
                f"the certificate of {self.server} is not the one in this site's key, or does not name that host "
                f"({trouble}); check --server and --key, and whether the server has renewed its keys"
            )
        if "WRONG_VERSION_NUMBER" in trouble or "RECORD_LAYER_FAILURE" in trouble:
            raise UserError(f"{self.server} does not speak TLS; check --server, and whether it runs --insecure")

    def await_last_reply(self, process: "Popen[bytes]") -> None:
        """Wait until the SuperNode has sent the site's scores, even through a break in the connection."""
        unsent = self.flower.home / UNSENT
        _wait_until(lambda: process.poll() is not None or not unsent.exists(), _LAST_REPLY_SECONDS)
        if unsent.exists():
            log.warning("The scores may not have reached the server. If it lacks them, run both commands again.")

    def _trouble(self) -> str:
        """Why the server cannot be used now; empty if it can. The status gets either."""
        if trouble := self._probe():
            self.status.note(connection=f"waiting for the server ({trouble})")
        else:
            self.status.note(last_contact=now())
        return trouble

    def _probe(self) -> str:
        trusted = self.key.certificate
        url = httpx.URL(f"{'https' if trusted else 'http'}://{self.server}/")
        verify = ssl.create_default_context(cadata=trusted) if trusted else False
        try:
            with httpx.stream("GET", url, verify=verify, trust_env=url.host not in THIS_MACHINE) as response:
                status = response.status_code  # the body stays unread, since it could have any size
        except httpx.TransportError as error:
            return str(error) or type(error).__name__
        return {204: "", 503: "it is starting"}.get(status, "something else answers there")


def _wait_until(condition: Callable[[], object], most_seconds: float) -> None:
    tenacity.Retrying(
        retry=tenacity.retry_if_result(operator.not_),
        wait=tenacity.wait_fixed(0.5),
        stop=tenacity.stop_after_delay(most_seconds),
        retry_error_callback=lambda _: None,
    )(condition)


def _answer_one(calls: "SimpleQueue[Connection]", answer: Callable[[bytes], bytes]) -> bool:
    """Answer one call from the relay app, and return whether there was one. The server asks again for a lost reply."""
    try:
        caller = calls.get(timeout=0.2)
        question = caller.recv_bytes()
    except (Empty, EOFError, OSError):
        return False
    with caller:
        reply = answer(question)
        with suppress(OSError):
            caller.send_bytes(reply)
    return True
