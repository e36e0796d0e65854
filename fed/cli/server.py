"""Train across the machines that run `fedprompt site`. The same command resumes a run."""

import argparse
from pathlib import Path

from fed.cli.flags import add_key_flag, add_overrides, add_preset, add_update, chosen_values
from fed.cli.numbers import number
from fed.remote.addresses import DEFAULT_PORT
from fed.remote.requirements import require_flower
from fed.settings.values import names
from fed.utils.errors import refuse_first
from fed.utils.limits import MOST_WHOLE_NUMBER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keys", type=Path, metavar="FOLDER", help="from `fedprompt keys`; its sites are the clients")
    add_preset(parser)
    parser.add_argument("--config-file", metavar="YAML", help="config keys that win over the preset")
    for flag in ("--trainer", "--backbone", "--seed", "--output-dir"):
        add_key_flag(parser, flag)
    add_update(parser, "the server's folder of an earlier run, to train again with its settings and weights")
    parser.add_argument(
        "--classes",
        default="",
        metavar="A,B,...",
        help="the class list; a site with another class is refused (default: all the sites' classes)",
    )
    parser.add_argument(
        "--listen",
        default="",
        metavar="ADDRESS",
        help="default: all interfaces if the keys name another machine, and otherwise loopback",
    )
    parser.add_argument(
        "--port", type=int, default=DEFAULT_PORT, help="the one port that sites connect to (default %(default)s)"
    )
    parser.add_argument(
        "--deadline",
        type=number(float, 0, MOST_WHOLE_NUMBER),
        default=600,
        metavar="SECONDS",
        help="how long to wait for a round (default 600); encoding and final scoring may take ten times that",
    )
    parser.add_argument(
        "--quorum",
        type=float,
        default=0.5,
        metavar="SHARE",
        help="the share of a round's sites that must answer (default 0.5)",
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="for trials: no TLS and no keys, so anyone who reaches the port may listen and join",
    )
    parser.add_argument("--sites", default="", metavar="A,B,...", help="with --insecure, the sites' names")
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    has_keys, has_sites, classes = bool(args.keys), bool(args.sites), names(args.classes)
    refuse_first(
        {
            "pass --keys with a folder from `fedprompt keys`, or else --insecure": has_keys == args.insecure,
            "--insecure and --sites go together; with --keys, the keys name the sites": has_sites != args.insecure,
            f"--deadline is {args.deadline:g}; it must be above 0": not args.deadline > 0,
            f"--quorum is {args.quorum:g}; it must be a share above 0 and at most 1": not 0 < args.quorum <= 1,
            f"--port is {args.port}; it must be from 1 to 65535": not 0 < args.port < 65536,
            "--classes needs two or more names, with commas": args.classes and len(classes) < 2,
        }
    )
    chosen = chosen_values(args, args.config_file)
    require_flower()
    from fed.remote.launch import Endpoint, serve
    from fed.remote.transport import Patience

    endpoint = Endpoint.of(args.keys, names(args.sites), args.listen, args.port)
    serve(chosen, args.preset, endpoint, classes, Patience(args.deadline, args.quorum), args.update)
