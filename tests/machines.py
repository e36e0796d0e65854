"""A server and its sites as real processes on loopback, and the same sites in a simulation."""

import json
import socket
import time
from contextlib import suppress
from unittest import mock
from uuid import uuid4

import psutil
import torch
from forking import start

from fed.cli.main import main
from fed.federation.trainer_pool import TrainerPool
from fed.utils.tensor_files import read_tensors
from support import CLASSES, FEW_ITERATIONS, stored_tensors, write_images

SMALL = "SEED 1 OPTIM.LR 0.01 TTA.VIEWS 4 DATALOADER.TRAIN_X.BATCH_SIZE 8 TRAINER.PFEDMOAP.GATE_HEADS 2".split()  # noqa: SIM905
SMALL += map(str, FEW_ITERATIONS)
PROMPT_OF_25_KB = "TRAINER.PROMPTFL.CSC", True, "TRAINER.PROMPTFL.N_CTX", 64
_PATIENCE = 400


def write_sites(folder, sites=("north", "south")):
    """They differ in size, and the first lacks a class, so that its own labels are not the run's."""
    for number, site in enumerate(sites):
        write_images(folder / site, CLASSES[not number :], each=8 + 2 * number, seed=number)
    return folder


def simulate(data, backbone, output, *keys):
    """Its clients step in turn, as sites do. Stepping together rounds differently, and training magnifies that."""
    places = ["--dataset", data, "--backbone", backbone, "--output-dir", output]
    with mock.patch.object(TrainerPool, "cohort_size", return_value=1):
        main(["train", *map(str, [*places, *SMALL, *keys])])
    return results_of(output)


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def assert_same_tensors(server, sites, simulation):
    """The server's shared tensors, and each site's personal ones and optimiser state."""
    found = {}
    for checkpoint in server.glob("*/checkpoint.safetensors"):
        found |= {f"{checkpoint.relative_to(server)}:{key}": one for key, one in read_tensors(checkpoint)[0].items()}
    for site in sites:
        found |= {key: tensor for key, tensor in stored_tensors(site).items() if "/clients/" in key}
    assert found
    torch.testing.assert_close(found, stored_tensors(simulation), rtol=0, atol=1e-5)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, what):
    end = time.monotonic() + _PATIENCE
    while not (found := condition()):
        assert time.monotonic() < end, f"waited in vain for {what}"
        time.sleep(0.2)
    return found


class Command:
    """What it starts inherits a mark, by which any that outlives it is found."""

    def __init__(self, words, console, code=""):
        self.console, self._mark = console, uuid4().hex
        if code:
            console.with_suffix(".py").write_text(code)
            words = [*words, "--import", console.with_suffix(".py")]
        self.process = start(words, console, STARTED_BY_TEST=self._mark)

    @property
    def output(self):
        return self.console.read_text()

    def says(self, words):
        until(lambda: words in self.output or not self.process.is_alive(), repr(words))
        assert words in self.output, self.output

    def ends(self, status=0):
        self.process.join(_PATIENCE)
        assert self.process.exitcode == status, self.output
        assert "Traceback" not in self.output
        assert not self.processes()

    def processes(self):
        everything = psutil.process_iter(["environ"])
        marked = {one for one in everything if (one.info["environ"] or {}).get("STARTED_BY_TEST") == self._mark}
        # The system shows the environment with which a process began, so the fork itself has no mark.
        return marked | ({psutil.Process(self.process.pid)} if self.process.is_alive() else set())

    def lose_power(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.join()


class Machines:
    def __init__(self, folder, backbone, sites=("north", "south")):
        self.folder, self.backbone, self.port, self.started = folder, backbone, free_port(), []
        self.data, self.keys = write_sites(folder / "data", sites), folder / "keys"
        main(["keys", str(self.keys), *sites, "--host", "127.0.0.1"])

    def server(self, *extra, code="", secure=True):
        places = ["--backbone", self.backbone, "--output-dir", self.folder / "server"]
        port = ["--listen", "127.0.0.1", "--port", self.port, *(["--keys", self.keys] if secure else [])]
        return self._start(["server", *places, *port, *SMALL, *extra], code)

    def site(self, name, *extra, code="", secure=True):
        who = ["--key", self.keys / "to-send" / f"{name}.key"] if secure else ["--insecure", "--name", name]
        places = ["--data", self.data / name, "--output-dir", self.folder / name, "--backbone", self.backbone]
        return self._start(["site", "--server", f"127.0.0.1:{self.port}", *who, *places, *extra], code)

    def stop(self):
        for command in self.started:
            command.lose_power()

    def _start(self, words, code):
        self.started.append(Command(words, self.folder / f"console{len(self.started)}.txt", code))
        return self.started[-1]
