"""`fedprompt keys`, `server` and `site`. What needs the flower extra is imported once that is known to be there."""

import argparse
import logging
import os
import re
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from yacs.config import CfgNode

from fed.remote.processes import LOOPBACK, THIS_MACHINE, address, flower_for
from fed.remote.settings import own_values, server_config
from fed.remote.wire import pack, unpack
from fed.runs import folder as run_folder
from fed.settings.values import Values, names, pairs
from fed.settings.yaml_files import read_yaml
from fed.utils.errors import UserError
from fed.utils.log import Log

log = logging.getLogger(__name__)

_PORT = 9092
_SERVER_FLAGS = {
    "--trainer": "TRAINER.NAME",
    "--backbone": "MODEL.BACKBONE.NAME",
    "--seed": "SEED",
    "--output-dir": "OUTPUT_DIR",
}


def keys(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Make a server's certificate and a key for each site, or add sites to them."""
    parser.add_argument("folder", type=Path, help="where they go; it stays on the server")
    parser.add_argument("sites", nargs="+", metavar="SITE", help="a name for each site")
    parser.add_argument(
        "--host", action="append", default=[], help="the name or address by which sites reach the server"
    )
    args = parser.parse_intermixed_args(arguments)
    _require_flower()
    from fed.remote.credentials import ServerKeys

    made = ServerKeys(args.folder.expanduser()).make(args.host, names(",".join(args.sites)))
    print("Send each site its file, privately:" if made else "Every site has its key already.", *made, sep="\n  ")
    print(f"Then start the server:\n  fedprompt server --keys {shlex.quote(str(args.folder))} --trainer NAME")


def server(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Train across the machines that run `fedprompt site`. The same command resumes a run."""
    parser.add_argument("--keys", type=Path, metavar="FOLDER", help="from `fedprompt keys`; its sites are the clients")
    parser.add_argument("--preset", default="", help="one of the trainer's YAML files, by stem (default vit_b16)")
    parser.add_argument("--config-file", type=Path, metavar="YAML")
    for flag, key in _SERVER_FLAGS.items():
        parser.add_argument(flag, dest=key, default="", help=f"sets {key}", metavar="VALUE")
    parser.add_argument("--classes", default="", metavar="A,B,...", help="refuse any other (default: all the sites')")
    parser.add_argument(
        "--listen", default="", metavar="ADDRESS", help="default: all, if the keys name another machine"
    )
    parser.add_argument("--port", type=int, default=_PORT)
    parser.add_argument("--deadline", type=float, default=600, metavar="SECONDS", help="for a round (default 600)")
    parser.add_argument("--quorum", type=float, default=0.5, metavar="SHARE", help="of a round's sites (default 0.5)")
    parser.add_argument("--insecure", action="store_true", help="no TLS and no keys: anyone may listen and join")
    parser.add_argument("--sites", default="", metavar="A,B,...", help="with --insecure, their names")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config keys; these win over all else")
    args = parser.parse_intermixed_args(arguments)
    _refuse(
        {
            "pass --keys with a folder from `fedprompt keys`, or else --insecure": bool(args.keys) == args.insecure,
            "--insecure and --sites go together; with --keys, the keys name the sites": bool(args.sites)
            != args.insecure,
            f"--deadline is {args.deadline:g}; it must be above 0": not args.deadline > 0,
            f"--quorum is {args.quorum:g}; it must be a share above 0 and at most 1": not 0 < args.quorum <= 1,
            f"--port is {args.port}; it must be from 1 to 65535": not 0 < args.port < 65536,
            "--classes needs two or more names, with commas": args.classes and len(names(args.classes)) < 2,
        }
    )
    chosen: Values = read_yaml(args.config_file.expanduser()) if args.config_file else {}
    chosen |= {key: value for key in _SERVER_FLAGS.values() if (value := getattr(args, key))} | pairs(args.overrides)
    cfg = server_config(chosen, args.preset)
    _require_flower()
    with _ending_on_signals():
        _serve(cfg, chosen, args)


def _serve(cfg: CfgNode, chosen: Values, args: argparse.Namespace) -> None:
    from fed.remote.backend import ServerRun
    from fed.remote.credentials import ServerKeys, site_names
    from fed.remote.link import open_link
    from fed.remote.proxy import listening
    from fed.remote.sites import Sites
    from fed.remote.transport import Patience

    keys = args.keys and ServerKeys(args.keys.expanduser())
    hosts, allowed = (keys.hosts(), keys.sites()) if keys else ([args.listen or LOOPBACK], {})
    if not (sites := site_names(list(allowed) or names(args.sites))):
        raise UserError("no site is allowed to join; add some with `fedprompt keys`")
    is_local = set(hosts) <= set(THIS_MACHINE)
    listen = args.listen or (LOOPBACK if is_local else "::" if ":" in hosts[0] else "0.0.0.0")

    @contextmanager
    def connect(folder: Path, of_run: Sequence[str]) -> Iterator[Sites]:
        public_keys = {name: allowed[name] for name in of_run if name in allowed}
        with listening(listen, args.port) as port, flower_for(folder) as flower:
            log.info(f"Listening on {address(listen, args.port)}{'' if keys else ', with no TLS and no keys'}.")
            log.info("At each site, with its own folder of images, run:")
            for name in public_keys if keys else of_run:
                who = ["--key", keys.file_for(name).name] if keys else ["--insecure", "--name", name]
                words = ["fedprompt", "site", "--server", address(hosts[0], args.port), *who, "--data", "FOLDER"]
                log.info(f"  {shlex.join(words)}")
            with open_link(flower, port, keys, public_keys) as link:
                yield Sites(link, of_run)

    ServerRun(cfg, chosen, sites, names(args.classes), Patience(args.deadline, args.quorum)).run(connect)


def site(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Join a `fedprompt server` with this machine's images, which stay here. The same command rejoins."""
    parser.add_argument("--server", required=True, metavar="HOST:PORT")
    parser.add_argument("--data", required=True, metavar="FOLDER", help="class folders, or a CSV of paths and labels")
    parser.add_argument("--key", type=Path, metavar="FILE", help="this site's, from `fedprompt keys` at the server")
    parser.add_argument("--output-dir", default="", help="this site's run folder (default runs/NAME)")
    parser.add_argument("--backbone", default="", help="where this machine has the server's weights")
    parser.add_argument("--afresh", action="store_true", help="rejoin though this site's run folder is lost")
    parser.add_argument("--insecure", action="store_true", help="no TLS and no key: anyone may pose as the server")
    parser.add_argument("--name", default="", help="with --insecure, this site's")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="such as USE_CUDA or DATASET.CLASS_NAMES")
    args = parser.parse_intermixed_args(arguments)
    given = re.fullmatch(r"(\[[\da-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?", args.server)
    _refuse(
        {
            "pass --key with this site's file from the server, or else --insecure": bool(args.key) == args.insecure,
            "--insecure and --name go together; with --key, the key names the site": bool(args.name) != args.insecure,
            f"--server is {args.server!r}; write HOST:PORT": not given or not 0 < int(given[2] or _PORT) < 65536,
        }
    )
    _require_flower()
    from fed.remote.credentials import SiteKey, site_names
    from fed.remote.node import Node
    from fed.remote.site import Site

    key = SiteKey.read(args.key.expanduser()) if args.key else SiteKey(*site_names([args.name]))
    chosen = {"OUTPUT_DIR": args.output_dir or f"runs/{key.site}"}
    chosen |= {"MODEL.BACKBONE.NAME": args.backbone} if args.backbone else {}
    own = own_values(chosen | pairs(args.overrides), args.data)
    folder, listener = Path(own["OUTPUT_DIR"]).expanduser(), Log()
    with _ending_on_signals(), listener.listening(), ExitStack() as stack:
        here = Site(key.site, own, folder, listener, stack, args.afresh)
        stack.enter_context(run_folder.locked(folder))
        host = args.server if given and given[2] else f"{args.server}:{_PORT}"
        log.info(f"Joining {host} as {key.site}")
        node = Node(stack.enter_context(flower_for(folder)), host, key)
        node.serve(lambda asked: pack(here.answer(unpack(asked))), lambda: here.is_finished or bool(here.ending))
        if here.ending:
            raise here.ending
        log.info(f"Label new images with: fedprompt predict {shlex.join([str(folder), '--client', key.site])} IMAGES")


def _refuse(mistakes: dict[str, object]) -> None:
    if mistake := next((words for words, is_made in mistakes.items() if is_made), ""):
        raise UserError(mistake)


def _require_flower() -> None:
    if os.name != "posix":
        raise UserError("several machines need Linux or macOS; on Windows, use WSL")
    if not (find_spec("flwr") and find_spec("psutil")):
        raise UserError("several machines need Flower; install it with: pip install 'fedprompt[flower]'")


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """As on Ctrl-C, so that the node signs off. Under nohup a hang-up stays ignored."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
