"""The `fedprompt` command: it finds the subcommand, and ends a mistake with one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fed.cli import bench, benchmark, data, export, inspect, keys, listing, predict, report, server, site, train
from fed.settings.extensions import import_extension
from fed.utils.errors import UserError, ending_cleanly, unknown

COMMANDS = {
    "train": train,
    "predict": predict,
    "inspect": inspect,
    "benchmark": benchmark,
    "report": report,
    "export": export,
    "list": listing,
    "data": data,
    "bench": bench,
    "keys": keys,
    "server": server,
    "site": site,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the subcommand that `argv` names (by default `sys.argv[1:]`). A UserError exits with status 2."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    # By default torch's idle threads spin, and on a busy machine they take the core from the thread that they wait for.
    # OpenMP reads this when torch is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot spell must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    with ending_cleanly():
        if not arguments or arguments[0] in ("-h", "--help"):
            summaries = "\n".join(f"  {name:11}{command.__doc__}" for name, command in COMMANDS.items())
            print(f"usage: fedprompt COMMAND [--help]\n\n{summaries}")
            return
        name, *rest = arguments
        if name not in COMMANDS:
            raise unknown("command", name, COMMANDS)
        parser = _Parser(f"fedprompt {name}", description=COMMANDS[name].__doc__, allow_abbrev=False)
        parser.add_argument(
            "--import", dest="modules", action="append", metavar="FILE", help="your own file or module, to import first"
        )
        COMMANDS[name].add_arguments(parser)
        args = parser.parse_intermixed_args(rest)
        for module in args.modules or ():
            import_extension(module)
        COMMANDS[name].run(args)
