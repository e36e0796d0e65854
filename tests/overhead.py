"""What a round across machines costs beyond its compute. A benchmark, and no test: python tests/overhead.py"""

import io
import json
import os
import subprocess
import sysconfig
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from tabulate import tabulate

from fed import TRAINER_REGISTRY, Trainer
from fed.federation.checks import overrides
from fed.federation.coordinator import Coordinator
from fed.federation.messages import Message
from fed.federation.trainer_pool import TrainerPool
from fed.remote.addresses import LOOPBACK
from fed.remote.credentials import ServerKeys, SiteKey
from fed.remote.link import submit, superlink
from fed.remote.processes import flower_for
from fed.remote.proxy import listening
from fed.remote.wire import pack
from fed.settings.config import resolve
from fed.settings.values import node
from fed.speed.workloads import Setting
from machines import PROMPT_OF_25_KB, Machines, free_port, results_of, until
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
    keys = *PROMPT_OF_25_KB, "FED.ROUNDS", ROUNDS
    try:
        for command in (machines.server("--trainer", "PromptFL", *keys), *map(machines.site, ("north", "south"))):
            command.ends()
    finally:
        machines.stop()
    rounds = results_of(machines.folder / "server")["rounds"]["PromptFL"]
    return [record["seconds"] for record in rounds], rounds[0]["bytes"] // 2


@contextmanager
def stock_node(home, server, keys, site):
    """Flower's own SuperNode, since ours refuses the idle app."""
    (home / "site.key").write_text(SiteKey.read(keys.file_for(site)).private_key)
    flags = f"--root-certificates={keys.certificate}", f"--auth-supernode-private-key={home / 'site.key'}"
    command = ["flower-supernode", f"--superlink={server}", f"--host={LOOPBACK}", f"--port={free_port()}", *flags]
    own = {"FLWR_HOME": str(home), "FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    own |= {"PATH": sysconfig.get_path("scripts"), "no_proxy": LOOPBACK}
    with subprocess.Popen(command, env=os.environ | own, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as node:
        try:
            yield
        finally:
            node.terminate()


def idle_rounds(machines, size):
    """An app that sends back what it gets, on the same keys and server."""
    keys, source = ServerKeys(machines.keys), machines.folder / "idle.py"
    source.write_text(IDLE_APP % (ROUNDS, size))
    with ExitStack() as stack:
        flower, *at_sites = (stack.enter_context(flower_for(machines.folder)) for _ in range(3))
        stack.enter_context(
            superlink(flower, stack.enter_context(listening(LOOPBACK, machines.port)), keys, keys.sites())
        )
        for site, own in zip(keys.sites(), at_sites, strict=True):
            stack.enter_context(stock_node(own.home, f"{LOOPBACK}:{machines.port}", keys, site))
        submit(flower, source)
        file = flower.home / "seconds.json"
        return json.loads(until(lambda: file.exists() and file.read_text(), "the idle app"))


def bytes_of_a_round():
    """For one site, at ViT-B/16's size and with each trainer's preset."""
    clip = Setting().load()
    for name in TRAINER_REGISTRY.registered_names():
        kind = TRAINER_REGISTRY.get(name)
        if kind.mode == "federated" and not (kind.trains_as or overrides(kind, Trainer, "summarise")):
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
