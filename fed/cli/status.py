"""Show what a server or a site is doing: who is connected, the round, the last contact and the likely end."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the run folder of a server or a site on this machine")
    parser.add_argument("--json", action="store_true", help="print JSON, for a monitoring program")


def run(args: argparse.Namespace) -> None:
    from fed.remote.status_report import described, status_of

    facts = status_of(args.folder.expanduser())
    print(json.dumps(facts, indent=1) if args.json else described(facts))
