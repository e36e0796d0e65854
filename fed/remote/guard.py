"""Runs a command, and ends it with all that it started once standard input closes.

Standard input closes however the parent ends, even by SIGKILL. A parent that is still alive writes a byte first. If no
byte came, the parent is dead, so this removes Flower's home, which holds a key. It runs as a script, without fed.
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
    child, started = psutil.Popen(command, stdin=subprocess.DEVNULL), set[psutil.Process]()
    is_wanted = True
    while is_wanted and child.poll() is None:
        is_wanted = not select.select([sys.stdin], [], [], 0.5)[0]
        # Noted as they come, since they cannot be found once their parent is gone.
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
