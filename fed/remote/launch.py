"""Starts a server or a site, with the Flower processes that it needs."""

import logging
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fed.remote.addresses import LOOPBACK, THIS_MACHINE, address
from fed.remote.backend import RemoteBackend
from fed.remote.credentials import ServerKeys, SiteKey, site_names
from fed.remote.expiry import refuse_ended, warning_of
from fed.remote.link import open_link
from fed.remote.node import Node
from fed.remote.processes import flower_for
from fed.remote.proxy import listening
from fed.remote.settings import is_published, own_values, server_config, server_update
from fed.remote.site import Site
from fed.remote.sites import Sites
from fed.remote.status import Status
from fed.remote.transport import Patience
from fed.runs.folder import locked
from fed.runs.resuming import backend_for
from fed.runs.run import Runner
from fed.settings.values import Values, names
from fed.utils.errors import UserError
from fed.utils.log import Log

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoint:
    """Where a server listens, and who may join it."""

    keys: ServerKeys | None  # None in insecure mode
    sites: list[str]
    host: str  # by which the sites reach it
    listen: str
    port: int

    @classmethod
    def of(cls, keys_folder: Path | None, sites: Sequence[str], listen: str, port: int) -> "Endpoint":
        """With keys, they name the sites and the host. By default it listens on loopback only if that is enough."""
        keys = ServerKeys(keys_folder.expanduser()) if keys_folder else None
        hosts = keys.hosts() if keys else [listen or LOOPBACK]
        refuse_ended(keys.end() if keys else None)
        if not (allowed := site_names(list(keys.sites()) if keys else sites)):
            raise UserError("no site is allowed to join; add some with `fedprompt keys`")
        everywhere = "::" if ":" in hosts[0] else "0.0.0.0"
        is_local = set(hosts) <= set(THIS_MACHINE)
        return cls(keys, allowed, hosts[0], listen or (LOOPBACK if is_local else everywhere), port)

    @contextmanager
    def connect(self, folder: Path, sites: Sequence[str], backbone: str, status: Status) -> Iterator[Sites]:
        """Start Flower for a run with these sites, and print the command that each is to run."""
        keys = self.keys
        status.note(address=address(self.host, self.port), certificate_end=keys.end() if keys else None)
        if keys and (warning := warning_of(keys.end())):
            log.warning(warning)
        with listening(self.listen, self.port) as port, flower_for(folder) as flower:
            log.info(f"Listening on {address(self.listen, self.port)}{'' if keys else ', with no TLS and no keys'}.")
            log.info("At each site, with its own folder of images, run:")
            for name in filter(keys.sites().__contains__, sites) if keys else sites:
                who = ["--key", keys.file_for(name).name] if keys else ["--insecure", "--name", name]
                words = ["fedprompt", "site", "--server", address(self.host, self.port), *who, "--data", "FOLDER"]
                words += [] if is_published(backbone) else ["--backbone", "WEIGHTS"]
                log.info(f"  {shlex.join(words)}")
            with open_link(flower, port, keys, sites) as link:
                yield Sites(link, sites, status)


def serve(
    chosen: Values, preset: str, endpoint: Endpoint, classes: Sequence[str], patience: Patience, update: str = ""
) -> None:
    """Train with the endpoint's sites as clients. `chosen` are the values that the user set."""
    if update:
        chosen, preset = server_update(update, chosen, preset)
    messages = Log()
    with _ending_on_signals():
        with messages.listening():
            precision = server_config(chosen, preset).MODEL.PRECISION
            backend = backend_for(
                lambda keys: server_config(chosen, preset, keys),
                lambda cfg: RemoteBackend(cfg, endpoint.sites, classes, patience, endpoint.connect, precision),
            )
        Runner(backend, chosen, messages=messages).execute()


def join(server: str, key: SiteKey, data: str, chosen: Values, afresh: bool, fewest_images: int | None) -> None:
    """Answer the server at HOST:PORT with the images in `data`, until the run ends."""
    refuse_ended(key.end())
    chosen = {"OUTPUT_DIR": f"runs/{key.site}"} | chosen
    trainers = names(chosen.pop("TRAINER.NAME", ""))
    own = own_values(chosen, data)
    folder, messages = Path(own["OUTPUT_DIR"]).expanduser(), Log()
    with _ending_on_signals(), messages.listening(), ExitStack() as stack:
        site = Site(key.site, own, folder, messages, stack, afresh, fewest_images, trainers)
        stack.enter_context(locked(folder))
        stack.enter_context(site.status.kept(folder, "site"))
        site.status.note(site=key.site, address=server, certificate_end=key.end())
        if warning := warning_of(key.end()):
            log.warning(warning)
        log.info(f"Joining {server} as {key.site}")
        node = Node(stack.enter_context(flower_for(folder)), server, key, site.status)
        node.serve(site.answer_packed, lambda: site.is_finished, lambda: bool(site.ending))
        if site.ending:
            raise site.ending
        log.info(f"Label new images with: fedprompt predict {shlex.join([str(folder), '--client', key.site])} IMAGES")


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that the node signs off. Under nohup a hang-up stays ignored."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
