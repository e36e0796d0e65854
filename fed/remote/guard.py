"""Runs a command, and ends it and all its descendants when standard input closes.

Standard input closes however the parent process ends, even by SIGKILL. A parent that stops the command on purpose
writes one byte first. If no byte came, the parent has died, so this script deletes Flower's home folder, which may hold
a private key. The script does not import fed.
"""

import os
import select
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

_GRACE_SECONDS = 5


def main(command: list[str]) -> int:
    """Run the command until it exits or standard input closes, then end its descendants. Returns its exit status."""
    child, started = psutil.Popen(command, stdin=subprocess.DEVNULL), set[psutil.Process]()
    is_wanted = True
    while is_wanted and child.poll() is None:
        is_wanted = not select.select([sys.stdin], [], [], 0.5)[0]
        # Record the descendants on every pass, since a process cannot be traced to us once its parent has exited.
        started = {one for one in started if one.is_running()} | set(psutil.Process().children(recursive=True))
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in started:
            with suppress(psutil.NoSuchProcess):
                stop(process)
        started = set(psutil.wait_procs(started, _GRACE_SECONDS)[1])
    if not (is_wanted or sys.stdin.read(1)):
        shutil.rmtree(os.environ["FLWR_HOME"], ignore_errors=True)
    return child.returncode or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
