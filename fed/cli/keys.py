"""Make a server's certificate and a key for each site; add, renew, revoke or list them."""

import argparse
import shlex
from pathlib import Path

from fed.cli.flags import add_overwrite
from fed.cli.numbers import number
from fed.remote.expiry import MOST_DAYS, warning_of
from fed.remote.requirements import require_flower
from fed.settings.values import names
from fed.utils.errors import refuse_first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, help="where the keys go; it stays on the server. Given alone, it is listed"
    )
    parser.add_argument("sites", nargs="*", metavar="SITE", help="a name for each site; a new one joins later runs")
    parser.add_argument(
        "--host", action="append", default=[], help="the name or address by which sites reach the server"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--renew", action="store_true", help="replace these sites' keys; with no SITE, the certificate and every key"
    )
    action.add_argument("--revoke", action="store_true", help="shut these sites out, also of a running server")
    parser.add_argument(
        "--days", type=number(int, 1, MOST_DAYS), help=f"how long a new certificate lasts (default {MOST_DAYS})"
    )
    add_overwrite(parser, "replace files in the way, or a certificate for another host")


def run(args: argparse.Namespace) -> None:
    sites, days = names(",".join(args.sites)), args.days or MOST_DAYS
    is_about_sites = args.revoke or (args.renew and sites)
    refuse_first(
        {
            "--revoke needs the names of the sites to shut out": args.revoke and not sites,
            "--host and --days are the certificate's; change them by --renew with no SITE": is_about_sites
            and (args.host or args.days),
        }
    )
    require_flower()
    from fed.remote.credentials import ServerKeys

    keys, made = ServerKeys(args.folder.expanduser()), []
    if args.revoke:
        keys.revoke(sites)
        print(f"Revoked: {', '.join(sites)}. A running server shuts them out within seconds.")
    elif args.renew:
        made = keys.renew_sites(sites) if sites else keys.renew_all(args.host, days)
        print("The earlier keys of these sites no longer work." if sites else "No earlier key works any longer.")
    elif (sites or args.host) and not (made := keys.make(args.host, sites, args.overwrite, days)):
        print("Every site has its key already.")
    print(f"The certificate names {', '.join(keys.hosts())}, and lasts until {keys.end():%Y-%m-%d}.")
    print(f"Sites that may join: {', '.join(keys.sites()) or 'none'}.")
    if warning := warning_of(keys.end()):
        print(warning)
    if made:
        print("Send each site its file, privately:", *made, sep="\n  ")
    if made and not is_about_sites:
        print(f"Then start the server:\n  fedprompt server --keys {shlex.quote(str(args.folder))} --trainer NAME")
