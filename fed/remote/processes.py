"""Runs Flower's programs, with a private home folder and with their telemetry and update checks off."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fed.remote.addresses import THIS_MACHINE

FLOWER_LOG = "flower.log"
ROUTES, REFUSAL = "routes", "refusal"  # in Flower's home: the socket of its routes, and what it has refused
UNSENT = "unsent"  # a file there, from when a site takes up a message until its reply has left
MOST_PART_BYTES = 5_300_000  # of one request or response; Flower sends a message in chunks of 5 MiB
REQUEST_ID = "idempotency-key"  # a header that has the same value in a site's request and in its repeats

_PROGRAMS = sys.executable, "-P", "-m", "fed.remote.programs"


@dataclass(frozen=True)
class Flower:
    """Runs the programs of `programs.py`, isolated from the user's own Flower settings.

    Args:
        home: their FLWR_HOME, a folder that only this user can enter. That is what keeps others from its sockets.
        log: the file to which the long-running programs append their output.
    """

    home: Path
    log: Path

    @property
    def socket(self) -> Path:
        """The Unix socket over which this process talks to the relay app."""
        return self.home / "socket"

    @contextmanager
    def running(self, *command: object) -> Iterator["subprocess.Popen[bytes]"]:
        guard = [sys.executable, "-P", str(Path(__file__).with_name("guard.py")), *_PROGRAMS, *map(str, command)]
        with (
            self.log.open("ab") as log,
            # A new process session keeps Ctrl-C from reaching Flower. The guard ends it when this block closes stdin.
            subprocess.Popen(
                guard, stdin=subprocess.PIPE, stdout=log, stderr=log, env=self._environment(), start_new_session=True
            ) as process,
        ):
            try:
                yield process
            finally:
                process.communicate(b".")

    def output(self, *command: object) -> str:
        ran = subprocess.run([*_PROGRAMS, *map(str, command)], capture_output=True, text=True, env=self._environment())
        return ran.stdout or ran.stderr

    def _environment(self) -> dict[str, str]:
        # Drop the user's FLWR_ variables, which can open more ports, and OTEL_ ones, which can send telemetry out.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FLWR_", "OTEL_"))}
        direct = ",".join(filter(None, [*THIS_MACHINE, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
        return inherited | {
            "PYTHONPATH": os.pathsep.join(sys.path),  # so that they import this same copy of fed
            "no_proxy": direct,
            "NO_PROXY": direct,
            "FLWR_HOME": str(self.home),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FEDPROMPT_SOCKET": str(self.socket),
        }


@contextmanager
def flower_for(folder: Path) -> Iterator[Flower]:
    """A `Flower` that logs into the run's `folder`. Its temporary home folder is deleted when the block ends."""
    with TemporaryDirectory(prefix="fedprompt-") as home:
        yield Flower(Path(home), folder / FLOWER_LOG)
