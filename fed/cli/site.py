"""Join a `fedprompt server` with this machine's images, which stay here. The same command rejoins."""

import argparse
from pathlib import Path

from fed.cli.flags import add_key_flag, add_overrides, add_preset, add_update, chosen_values
from fed.cli.numbers import number
from fed.remote.addresses import server_address
from fed.remote.requirements import require_flower
from fed.utils.errors import refuse_first
from fed.utils.limits import MOST_WHOLE_NUMBER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", default="", metavar="HOST:PORT", help="the server's address")
    parser.add_argument("--data", required=True, metavar="FOLDER", help="class folders, or a CSV of paths and labels")
    parser.add_argument(
        "--key", type=Path, metavar="FILE", help="this site's key file, from `fedprompt keys` at the server"
    )
    add_key_flag(parser, "--output-dir", help="this site's run folder (default runs/NAME)")
    add_key_flag(parser, "--backbone", help="this machine's copy of the server's weights, unless open_clip lists them")
    add_update(parser, "this site's folder of the run that the server updates")
    parser.add_argument(
        "--afresh",
        action="store_true",
        help="rejoin although this site's run folder is lost; personal tensors start anew",
    )
    parser.add_argument(
        "--fewest-images",
        type=number(int, 1, MOST_WHOLE_NUMBER),
        metavar="N",
        help="the fewest training images of a class to send sums of (default 5, or 8 if it would be the only class)",
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="connect without TLS, to an --insecure server; anyone may then pose as it",
    )
    parser.add_argument("--name", default="", help="with --insecure, this site's name")
    parser.add_argument("--dry-run", action="store_true", help="list what this site would send, and contact no server")
    add_key_flag(
        parser,
        "--trainer",
        help="refuse any trainer but these, as in PromptFL,Tally. With --dry-run it is the server's one trainer; give "
        "its --preset and KEY VALUE pairs too",
    )
    add_preset(parser)
    add_overrides(parser, "only this machine's own keys, such as DEVICE or DATASET.CLASS_NAMES")


def run(args: argparse.Namespace) -> None:
    if args.dry_run:
        _dry_run(args)
        return
    refuse_first(
        {
            "pass --server with the server's HOST:PORT, or else --dry-run": not args.server,
            "--preset is the server's to set; a site takes it only with --dry-run": args.preset,
            "pass --key with this site's file from the server, or else --insecure": bool(args.key) == args.insecure,
            "--insecure and --name go together; with --key, the key names the site": bool(args.name) != args.insecure,
        }
    )
    server = server_address(args.server)
    require_flower()
    from fed.remote.credentials import SiteKey, site_names
    from fed.remote.launch import join
    from fed.remote.settings import site_update

    key = SiteKey.read(args.key.expanduser()) if args.key else SiteKey(*site_names([args.name]))
    chosen = chosen_values(args)
    chosen = site_update(args.update, chosen) if args.update else chosen
    join(server, key, args.data, chosen, args.afresh, args.fewest_images)


def _dry_run(args: argparse.Namespace) -> None:
    refuse_first({"--dry-run cannot try an update, which needs the server's earlier run; drop --update": args.update})
    require_flower()
    from fed.remote.credentials import SiteKey, site_names
    from fed.remote.rehearsal import rehearse

    (name,) = site_names([SiteKey.read(args.key.expanduser()).site if args.key else args.name or "this site"])
    print(rehearse(name, args.data, chosen_values(args), args.preset, args.fewest_images))
