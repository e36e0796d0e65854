"""Show what the cache holds, or trim its features."""

import argparse

from fed.cli.numbers import number
from fed.utils.limits import MOST_WHOLE_NUMBER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    amount = number(float, 0, MOST_WHOLE_NUMBER)
    parser.add_argument(
        "action", nargs="?", choices=["trim"], help="delete features; without it, show what the cache holds"
    )
    parser.add_argument(
        "--max-gb", type=amount, metavar="GB", help="keep this much, of the features used most recently"
    )
    parser.add_argument("--unused-days", type=amount, metavar="N", help="delete the features not used for this long")


def run(args: argparse.Namespace) -> None:
    from fed.runs.cache import describe_cache, trim_cache
    from fed.utils.errors import UserError
    from fed.utils.files import cache_root

    if not args.action and (args.max_gb, args.unused_days) != (None, None):
        raise UserError("a limit needs the action trim, as in `fedprompt cache trim --max-gb 5`")
    print(trim_cache(cache_root(), args.max_gb, args.unused_days) if args.action else describe_cache(cache_root()))
