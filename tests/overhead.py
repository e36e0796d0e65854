"""What a round across machines costs beyond its compute. A benchmark, and no test: python tests/overhead.py"""

import io
import json
import os
import tomllib
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from tabulate import tabulate

from fed import TRAINER_REGISTRY
from fed.federation.coordinator import Coordinator
from fed.federation.messages import Message
from fed.federation.trainer_pool import TrainerPool
from fed.remote.credentials import ServerKeys, SiteKey
from fed.remote.link import CONNECTION, submit, superlink
from fed.remote.node import Node
from fed.remote.processes import LOOPBACK, flower_for
from fed.remote.proxy import listening
from fed.remote.wire import pack
from fed.settings.config import resolve
from fed.settings.values import node
from fed.speed.workloads import Setting
from machines import Machines, results_of, until
from support import CLASSES, write_backbone

ROUNDS = 8  # of which the first is not counted
IDLE_APP = """
import json, os, pathlib, time
import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
site = ClientApp()

@server.main()
def serve(grid, context):
    while len(nodes := list(grid.get_node_ids())) < 2:
        time.sleep(0.2)
    seconds = []
    for _ in range(%d):
        started, content = time.monotonic(), RecordDict({"ctx": ArrayRecord([np.random.rand(%d // 8)])})
        replies = list(grid.send_and_receive([Message(content, node, "query") for node in nodes]))
        assert len(replies) == 2 and not any(reply.has_error() for reply in replies)
        seconds.append(time.monotonic() - started)
    pathlib.Path(os.environ["FLWR_HOME"], "seconds.json").write_text(json.dumps(seconds))

@site.query()
def answer(message, context):
    return Message(message.content, reply_to=message)
"""


def our_rounds(machines):
    """With a CLIP so small that its compute is a few milliseconds, which are left in."""
    keys = "TRAINER.PROMPTFL.CSC", True, "TRAINER.PROMPTFL.N_CTX", 64, "FED.ROUNDS", ROUNDS
    try:
        for command in (machines.server("--trainer", "PromptFL", *keys), *map(machines.site, ("north", "south"))):
            command.ends()
    finally:
        machines.stop()
    rounds = results_of(machines.folder / "server")["rounds"]["PromptFL"]
    return [record["seconds"] for record in rounds], rounds[0]["bytes"] // 2


def idle_rounds(machines, size):
    """An app that sends back what it gets, on the same keys, with its nodes on the SuperLink's own port."""
    keys, source = ServerKeys(machines.keys), machines.folder / "idle.py"
    source.write_text(IDLE_APP % (ROUNDS, size))
    with ExitStack() as stack:
        flower, *at_sites = (stack.enter_context(flower_for(machines.folder)) for _ in range(3))
        stack.enter_context(superlink(flower, stack.enter_context(listening(LOOPBACK, 0)), keys, keys.sites()))
        address = tomllib.loads((flower.home / "config.toml").read_text())["superlink"][CONNECTION]["address"]
        for site, own in zip(keys.sites(), at_sites, strict=True):
            stack.enter_context(Node(own, address, SiteKey.read(keys.file_for(site))).running())
        submit(flower, source)
        file = flower.home / "seconds.json"
        return json.loads(until(lambda: file.exists() and file.read_text(), "the idle app"))


def bytes_of_a_round():
    """For one site, at ViT-B/16's size and with each trainer's preset."""
    clip = Setting().load()
    for name in TRAINER_REGISTRY.registered_names():
        if (kind := TRAINER_REGISTRY.get(name)).mode == "federated" and not kind.trains_as:
            cfg = resolve({"TRAINER.NAME": name, "DATASET.NAME": "ImageFolder"})
            model = TrainerPool(kind(clip, node(cfg, kind.config_node()), CLASSES), "federated")
            server, upload = Coordinator(model), Message(model.initial_shared, {"examples": 1})
            server.merge({"0": upload})
            yield name, len(pack(Message(upload.tensors))), len(pack(Message(server.send("0"))))


if __name__ == "__main__":
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        os.environ |= {"FEDPROMPT_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        machines = Machines(Path(folder), write_backbone(Path(folder, "tiny")))
        ours, size = our_rounds(machines)
        idle = idle_rounds(machines, size)
    ours, idle = fmean(ours[1:]), fmean(idle[1:])
    print(f"Two sites, {size:,} bytes: {ours:.2f} s a round, the idle app {idle:.2f} s, ratio {ours / idle:.2f}")
    print(tabulate(bytes_of_a_round(), ["Trainer", "Bytes up", "Bytes down"], intfmt=","))
