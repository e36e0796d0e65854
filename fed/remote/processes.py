"""Runs Flower's programs, with a private home folder and with their telemetry and update checks off."""

import os
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fed.remote.addresses import LOOPBACK, THIS_MACHINE

FLOWER_LOG = "flower.log"


@dataclass(frozen=True)
class Flower:
    home: Path  # only this user can enter it
    log: Path

    @property
    def socket(self) -> Path:
        """Where this process and the Flower app meet."""
        return self.home / "socket"

    @contextmanager
    def running(self, *command: object) -> Iterator["subprocess.Popen[bytes]"]:
        guard = [sys.executable, "-P", str(Path(__file__).with_name("guard.py")), *map(str, command)]
        with (
            self.log.open("ab") as log,
            # In a session of its own, so that Ctrl-C reaches only us. Leaving this block closes the guard's input.
            subprocess.Popen(
                guard, stdin=subprocess.PIPE, stdout=log, stderr=log, env=self._environment(), start_new_session=True
            ) as process,
        ):
            try:
                yield process
            finally:
                process.communicate(b".")

    def output(self, *command: object) -> str:
        ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=self._environment())
        return ran.stdout or ran.stderr

    def _environment(self) -> dict[str, str]:
        # Flower's own variables can open further ports, and OpenTelemetry's name a host.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FLWR_", "OTEL_"))}
        direct = ",".join(filter(None, [*THIS_MACHINE, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
        return inherited | {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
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
    with TemporaryDirectory(prefix="fedprompt-") as home:
        yield Flower(Path(home), folder / FLOWER_LOG)


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
