"""The `fedprompt` command: it finds the subcommand, and ends a mistake with one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from fed.utils.errors import UserError, ending_cleanly, unknown

# Each has a module in this package. They are imported inside `main`, where Ctrl-C ends with one line.
COMMANDS = (
    *("train", "predict", "evaluate", "inspect", "benchmark", "report", "export", "list", "data", "cache", "bench"),
    *("keys", "server", "site", "status"),
)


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
            summaries = "\n".join(f"  {name:11}{_module_of(name).__doc__}" for name in COMMANDS)
            print(f"usage: fedprompt COMMAND [--help]\n\n{summaries}")
            return
        name, *rest = arguments
        if name not in COMMANDS:
            raise unknown("command", name, COMMANDS)
        args = parser_of(name).parse_intermixed_args(rest)
        from fed.settings.extensions import import_extension

        for module in args.modules or ():
            import_extension(module)
        _module_of(name).run(args)


def parser_of(command: str) -> argparse.ArgumentParser:
    """The parser of one subcommand."""
    module = _module_of(command)
    parser = _Parser(f"fedprompt {command}", description=module.__doc__, allow_abbrev=False)
    parser.add_argument(
        "--import", dest="modules", action="append", metavar="FILE", help="your own file or module, to import first"
    )
    module.add_arguments(parser)
    return parser


def _module_of(command: str) -> ModuleType:
    return import_module(f"fed.cli.{'listing' if command == 'list' else command}")
