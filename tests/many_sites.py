"""A round's cost to the server, with many sites on loopback. A benchmark, not a test: python tests/many_sites.py 16"""

import io
import os
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from machines import PROMPT_OF_25_KB, Machines, results_of
from support import write_backbone

ROUNDS = 8  # of which the first is not counted


def usage(server):
    """The time, and the CPU seconds and resident bytes of all the server's processes."""
    seconds = memory = 0
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            seconds, memory = seconds + sum(process.cpu_times()[:2]), memory + process.memory_info().rss
    return time.monotonic(), seconds, memory


def usage_after_each_round(machines, names):
    server = machines.server("--trainer", "PromptFL", "FED.ROUNDS", ROUNDS, *PROMPT_OF_25_KB)
    sites = [machines.site(name) for name in names]
    for number in range(1, ROUNDS + 1):
        server.says(f"round {number} of {ROUNDS}: {len(names)} of")
        yield usage(server)
    for command in (server, *sites):
        command.ends()


if __name__ == "__main__":
    names = [f"site{number:02}" for number in range(int(sys.argv[1]))]
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        os.environ |= {"FEDPROMPT_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        machines = Machines(Path(folder), write_backbone(Path(folder, "tiny")), names)
        try:
            times, cpu, memory = zip(*usage_after_each_round(machines, names), strict=True)
        finally:
            machines.stop()
        size = results_of(Path(folder, "server"))["rounds"]["PromptFL"][0]["bytes"] // len(names)
    print(
        f"{len(names)} sites, {size:,} bytes each: a round takes {(times[-1] - times[0]) / (ROUNDS - 1):.1f} s, "
        f"{(cpu[-1] - cpu[0]) / (ROUNDS - 1):.2f} s of the server's CPU, and {max(memory) / 1e9:.2f} GB at the server"
    )
