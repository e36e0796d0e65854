"""Where a job runs: in this process, in one of its own, or on a SLURM cluster."""

import logging
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import fed
from fed.settings.extensions import IMPORTED
from fed.utils.errors import UserError

CONSOLE = "console.txt"


class Workers:
    """Runs one job at a time, in this process. A job's future holds what went wrong, or nothing."""

    slots = 1

    def __init__(self, train: Callable[[list[str]], object]) -> None:
        self._train = train

    def start(self, arguments: list[str], folder: Path) -> Future[str]:
        outcome: Future[str] = Future()
        about_cache, terminal = logging.getLogger("fed.clip"), logging.StreamHandler(sys.stdout)
        about_cache.addHandler(terminal)  # what a run is about to write there should not wait in a file
        with (folder / CONSOLE).open("w", encoding="utf-8", errors="backslashreplace") as console:
            try:
                with redirect_stdout(console):
                    self._train(arguments)
                outcome.set_result("")
            except UserError as error:
                print(f"fedprompt: error: {error}", file=console)
                outcome.set_result(str(error))
            except Exception as error:  # whatever it is, the other runs go on
                traceback.print_exc(file=console)
                outcome.set_result(repr(error))
            finally:
                about_cache.removeHandler(terminal)
        return outcome

    def stop(self) -> None:
        """End whatever still runs."""


class Processes(Workers):
    """One for each of the `gpus`, which may repeat; an empty name leaves the choice of device as it is."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self.slots, self._threads = len(gpus), ThreadPoolExecutor(len(gpus))
        self._free: SimpleQueue[str] = SimpleQueue()
        for gpu in gpus:
            self._free.put(gpu)
        self._running: list[subprocess.Popen[bytes]] = []

    def start(self, arguments: list[str], folder: Path) -> Future[str]:
        gpu, cores = self._free.get(), max(1, (os.cpu_count() or 1) // self.slots)
        environment = {"OMP_NUM_THREADS": str(cores), **os.environ, **({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})}
        with (folder / CONSOLE).open("wb") as console:
            process = subprocess.Popen(_command(arguments), stdout=console, stderr=console, env=environment)
        self._running.append(process)

        def wait() -> str:
            status = process.wait()
            self._free.put(gpu)
            return _cause(status, folder)

        return self._threads.submit(wait)

    def stop(self) -> None:
        for process in self._running:
            process.terminate()
        self._threads.shutdown()


class Cluster(Workers):
    """`parameters` are submitit's, and `cluster` may name its local executor in place of SLURM."""

    def __init__(self, slots: int, logs: Path, parameters: Mapping[str, Any]) -> None:
        if not find_spec("submitit"):
            raise UserError("--slurm needs submitit; install it with: pip install 'fedprompt[slurm]'")
        import submitit

        parameters = {"name": "fedprompt", "gpus_per_node": 1, "cpus_per_task": 8, "timeout_min": 1440, **parameters}
        try:
            self._executor = submitit.AutoExecutor(logs, cluster=parameters.pop("cluster", "slurm"))
            self._executor.update_parameters(**parameters)
        except (RuntimeError, ValueError, NameError, AssertionError) as error:
            raise UserError(f"--slurm was refused by submitit: {' '.join(str(error).split())}") from error
        self.slots, self._threads = slots, ThreadPoolExecutor(slots)
        self._running: list[Any] = []

    def start(self, arguments: list[str], folder: Path) -> Future[str]:
        from submitit.core.utils import FailedJobError, UncompletedJobError

        try:
            job = self._executor.submit(_run_on_node, _command(arguments), folder, Path.cwd())
        except FailedJobError as error:
            raise UserError(f"the cluster took no job ({error}); check --slurm") from error
        self._running.append(job)

        def wait() -> str:
            try:
                return job.result()
            except UncompletedJobError:
                return f"cluster job {job.job_id} ended as {job.state}; see {job.paths.stderr}"

        return self._threads.submit(wait)

    def stop(self) -> None:
        for job in self._running:
            if not job.done():
                job.cancel(check=False)
        self._threads.shutdown()


def _run_on_node(command: list[str], folder: Path, cwd: Path) -> str:
    with (folder / CONSOLE).open("wb") as console:
        return _cause(subprocess.run(command, stdout=console, stderr=console, cwd=cwd).returncode, folder)


def _command(arguments: list[str]) -> list[str]:
    """Of this very copy of fedprompt, which in a checkout need not be the installed one."""
    script = Path(fed.__file__).parents[1] / "train.py"
    imports = [f"--import={module}" for module in IMPORTED]
    is_checkout = not (Path(fed.__file__).parent / "trainers").is_dir()
    return [sys.executable, *([str(script)] if is_checkout else ["-P", "-m", "fed", "train"]), *imports, *arguments]


def _cause(status: int, folder: Path) -> str:
    if status <= 0:
        return f"ended by signal {-status}" if status else ""
    *_, last = ["", *(folder / CONSOLE).read_text("utf-8", "replace").strip().splitlines()]
    return last.removeprefix("fedprompt: error: ") or f"ended with status {status}"
