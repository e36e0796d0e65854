"""A real SuperLink and real SuperNodes on loopback."""

import hashlib
import os
import pwd
import ssl
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from bad_line import BadLine

from fed import Predictor
from fed.cli.main import main
from fed.remote.credentials import ServerKeys
from fed.remote.ledger import Ledger
from fed.remote.link import submit, superlink
from fed.remote.processes import ROUTES, flower_for
from fed.remote.proxy import listening
from fed.remote.status_report import status_of
from fed.remote.wire import unpack
from fed.utils.tensor_files import read_tensors
from machines import Machines, assert_same_tensors, results_of, simulate, until
from support import CLASSES

RECORDING = """
import itertools, pathlib
from fed.remote.link import Link
exchange, numbers = Link.exchange, itertools.count()
def recording(self, *arguments):
    news = exchange(self, *arguments)
    for content in news.replies.values():
        pathlib.Path(f"{next(numbers)}.reply").write_bytes(content)
    return news
Link.exchange = recording
"""
# An app that notes which of Flower's programs loaded it, and sends one message to the first site that joins.
ANOTHER_APP = """
import os, pathlib, sys, time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
pathlib.Path(%r, f"loaded-by-{pathlib.Path(sys.argv[0]).name}").touch()
server = ServerApp()
site = ClientApp()
@server.main()
def serve(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.2)
    grid.send_and_receive([Message(RecordDict(), nodes[0], "query")])
"""
# It gives up root's rights only once Python has started, since another user may be unable to read this install.
AS_ANOTHER_USER = """
import os, socket, sys
os.setgroups([]), os.setgid(int(sys.argv[1])), os.setuid(int(sys.argv[1]))
for path in sys.argv[2:]:
    print(os.strerror(socket.socket(socket.AF_UNIX).connect_ex(path)))
"""
# After the work of round 2, until the test lets its upload go.
HOLDING = """
import os, time
from fed.remote.site import Site
answer = Site.answer
def holding(self, message):
    reply = answer(self, message)
    if message.values.get("orders", {}).get("round") == 2:
        print("holding", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.2)
    return reply
Site.answer = holding
"""
PERSONAL = "--trainer", "FedOTP", "FED.ROUNDS", 3


@pytest.fixture
def machines(tmp_path, backbone):
    machines = Machines(tmp_path, backbone)
    yield machines
    machines.stop()


def listeners(command, kind):
    """The addresses of the command's listening ports, or of its named Unix sockets."""
    found = [one for process in command.processes() if process.is_running() for one in process.net_connections(kind)]
    return {one.laddr for one in found if one.laddr and (kind == "unix" or one.status == psutil.CONN_LISTEN)}


def home_of(command):
    (home,) = {one.environ().get("FLWR_HOME") for one in command.processes()} - {None, os.environ.get("FLWR_HOME")}
    return Path(home)


def test_flower_ends_with_the_simulations_tensors_and_sends_nothing_private(machines, backbone, tmp_path):
    keys = ["--trainer", "PromptFL", "TRAINER.ROWS", "PromptFL,pFedMoAP", "FED.ROUNDS", 2]
    keys += ["FED.FINETUNE_EPOCHS", 1, "TTA.METHODS", "Blend", "TRAINER.PROMPTFL.MAX_ROUNDS", 1]
    agreed = "--trainer", "PromptFL,pFedMoAP"
    commands = machines.server(*keys, code=RECORDING), machines.site("north"), machines.site("south", *agreed)
    for command in commands:
        command.ends()
    # It reads the features that the sites cached.
    expected = simulate(machines.data, backbone, tmp_path / "simulation", *keys)

    assert (
        f"fedprompt site --server 127.0.0.1:{machines.port} --key north.key --data FOLDER --backbone WEIGHTS"
        in commands[0].output
    )
    assert "pFedMoAP, round 2 of 2: 2 of 2 sites" in commands[0].output
    assert_same_tensors(tmp_path / "server", [tmp_path / "north", tmp_path / "south"], tmp_path / "simulation")
    assert results_of(tmp_path / "server")["methods"] == expected["methods"]

    recorded = [entry["sha256"] for site in ("north", "south") for entry in Ledger(tmp_path / site).entries()]
    assert sorted(recorded) == sorted(hashlib.sha256(one.read_bytes()).hexdigest() for one in tmp_path.glob("*.reply"))
    replies = [unpack(file.read_bytes()) for file in tmp_path.glob("*.reply")]
    allowed = [
        {"classes": list(CLASSES[1:]), "examples": 20},
        {"classes": list(CLASSES), "examples": 30},
        *(
            {
                row: {key: of[client][site][key] for key in ("correct", "total")}
                for row, of in expected["clients"].items()
            }
            for client, site in (("0", "north"), ("1", "south"))
        ),
        {},
    ]
    assert len(replies) == 2 * (3 + 3 + 3)
    assert all(reply.values in allowed for reply in replies)
    uploads = [{name: one.shape for name, one in reply.tensors.items()} for reply in replies if reply.tensors]
    assert sorted(uploads, key=len) == [{"ctx": (16, 16)}] * 6 + [{"losses": (41,), "histogram": (4096,)}] * 2

    apart, together = (
        Predictor(tmp_path / run, client="north", adapter="Blend").predict(machines.data / "south")
        for run in ("north", "simulation")
    )
    assert [one.label for one in apart] == [one.label for one in together]


@pytest.mark.processes
def test_flower_lets_in_only_registered_sites_and_only_to_the_fleet_routes(machines, tmp_path):
    (machines.keys / "allowed" / "south.pub").unlink()
    main(["keys", str(tmp_path / "other"), "north", "--host", "127.0.0.1"])
    server = machines.server("--trainer", "PromptFL")
    stranger = machines.site("south", code="from fed.remote import node\nnode.REFUSAL_SECONDS = 0")
    misled = machines.site("north", "--key", tmp_path / "other/to-send/north.key")
    misled.ends(2)
    assert "is not the one in this site's key" in misled.output
    stranger.ends(2)
    assert "refuses the site south" in stranger.output

    trust = ssl.create_default_context(cafile=machines.keys / "server.crt")
    home = home_of(server)
    own = httpx.Client(transport=httpx.HTTPTransport(trust, uds=str(home / ROUTES)), trust_env=False)
    with own, httpx.Client(verify=trust, trust_env=False) as client:
        for path in ("control/start-run", "control/register-node", "control/list-runs", "fleet/register-node"):
            assert own.post(f"https://127.0.0.1/v1/{path}").status_code != 404
            assert client.post(f"https://127.0.0.1:{machines.port}/v1/{path}").status_code == 404
        assert (
            client.post(f"https://127.0.0.1:{machines.port}/v1/fleet/push-object", content=bytes(6 << 20)).status_code
            == 413
        )

    server.process.kill()
    until(lambda: not server.processes(), "Flower to end with the server")
    assert not home.exists()


@pytest.mark.processes
def test_flower_listens_on_one_port_and_otherwise_where_only_its_user_can_connect(machines):
    server, site = machines.server("--trainer", "PromptFL"), machines.site("north")
    site.says("Joined")
    until(lambda: status_of(machines.folder / "server")["sites"]["north"]["last_answer"], "the site's answer")
    at_server, at_site = (status_of(machines.folder / name) for name in ("server", "north"))
    assert [one["connected"] for one in at_server["sites"].values()] == [True, False]
    assert (at_site["state"], at_site["connection"], at_site["messages_sent"]) == ("running", "connected", 1)
    assert listeners(server, "inet") == {("127.0.0.1", machines.port)}
    assert listeners(site, "inet") == set()
    sockets = []
    for command in (server, site):
        home = home_of(command)
        assert stat.S_IMODE(home.stat().st_mode) == 0o700
        assert {Path(path).parent for path in listeners(command, "unix")} == {home}
        sockets += listeners(command, "unix")
    assert [Path(path).name for path in sockets].count(ROUTES) == 2

    if os.geteuid():
        pytest.skip("only root can become another user")
    for user, outcome in (("nobody", "Permission denied"), ("root", "Success")):
        routes = [path for path in sockets if user == "nobody" or path.endswith(ROUTES)]
        command = [sys.executable, "-c", AS_ANOTHER_USER, str(pwd.getpwnam(user).pw_uid), *routes]
        assert subprocess.check_output(command, text=True).splitlines() == [outcome] * len(routes)


@pytest.mark.processes
def test_flower_refuses_another_app_at_a_site_and_never_starts_it(machines, tmp_path):
    """The server holds the right keys, as its operator does."""
    (source := tmp_path / "another.py").write_text(ANOTHER_APP % str(tmp_path))
    keys = ServerKeys(machines.keys)
    with flower_for(tmp_path) as flower, listening("127.0.0.1", machines.port) as port:
        site = machines.site("north")
        with superlink(flower, port, keys, ["north"]):
            submit(flower, source)
            site.ends(2)
    assert "sent another app than the one that is installed here" in site.output.splitlines()[-1]
    assert [file.name for file in tmp_path.glob("loaded-by-*")] == ["loaded-by-server-app"]


@pytest.mark.processes
def test_flower_without_keys_needs_only_names(machines, backbone, tmp_path):
    keys = "--trainer", "ZeroshotCLIP"
    server = machines.server(*keys, "--insecure", "--sites", "south", secure=False)
    for command in (server, machines.site("south", secure=False)):
        command.ends()
    expected = simulate(machines.data / "south", backbone, tmp_path / "simulation", *keys)["methods"]["ZeroshotCLIP"]
    assert results_of(tmp_path / "server")["methods"] == {"ZeroshotCLIP": {"south": expected["accuracy"]}}


@pytest.mark.processes
def test_flower_shuts_out_a_replaced_key_while_it_runs_and_takes_the_new_one(machines):
    server = machines.server("--trainer", "ZeroshotCLIP")
    old = machines.site("north", code="from fed.remote import node\nnode.REFUSAL_SECONDS = 0")
    old.says("Joined")
    main(["keys", str(machines.keys), "north", "--renew"])
    server.says("north may join with its new key")
    old.ends(2)
    assert "its key was revoked or renewed" in old.output
    for command in (machines.site("north"), machines.site("south"), server):
        command.ends()


@pytest.mark.sigkill
def test_flower_leaves_out_a_killed_site_which_rejoins_with_its_state(machines, tmp_path):
    """Round 3 waits for north, which in turn waits until south is back."""
    waiting = HOLDING.replace("== 2", "== 3")
    server = machines.server("--trainer", "FedOTP", "FED.ROUNDS", 4)
    north, south = machines.site("north", code=waiting), machines.site("south", code=HOLDING)
    south.says("holding")
    south.lose_power()
    state = tmp_path / "south/FedOTP/clients/1"
    after_round_one = read_tensors(state / "round-1.safetensors")[0]
    server.says("south is left out of round 2")
    south = machines.site("south")
    south.says("FedOTP, round 3 of 4")
    assert sorted(file.name for file in state.iterdir()) == ["round-1.safetensors", "round-3.safetensors"]
    assert any(name.startswith("personal/") for name in after_round_one)
    (tmp_path / "go").touch()
    for command in (server, north, south):
        command.ends()
    assert [record["clients"] for record in results_of(tmp_path / "server")["rounds"]["FedOTP"]] == [2, 1, 2, 2]


@pytest.mark.sigkill
def test_flower_resumes_a_killed_server_from_its_last_round(machines, backbone, tmp_path):
    server, sites = machines.server(*PERSONAL), [machines.site("north"), machines.site("south")]
    sites[0].says("round 2 of 3")
    server.lose_power()
    server = machines.server(*PERSONAL)
    for command in (server, *sites):
        command.ends()
    simulate(machines.data, backbone, tmp_path / "simulation", *PERSONAL)
    assert "round 1 of 3" not in server.output
    assert_same_tensors(tmp_path / "server", [tmp_path / "north", tmp_path / "south"], tmp_path / "simulation")


@pytest.mark.slow
def test_flower_loses_no_round_to_bad_lines_or_to_one_that_is_cut(tmp_path, backbone, monkeypatch):
    names, keys = ("east", "north", "south", "west"), ("--trainer", "FedOTP", "FED.ROUNDS", 8)
    machines = Machines(tmp_path, backbone, names)
    lines = {name: BadLine(machines.port, seed) for seed, name in enumerate(names)}
    try:
        server = machines.server(*keys, "--deadline", 30)
        sites = [
            machines.site(name, "--server", f"127.0.0.1:{line.port}", code=HOLDING * (name == "west"))
            for name, line in lines.items()
        ]
        sites[-1].says("holding")
        lines["west"].cut()
        (tmp_path / "go").touch()
        server.says("west is left out of round 2")
        lines["west"].is_cut = False
        for command in (server, *sites):
            command.ends()
    finally:
        machines.stop()
        for line in lines.values():
            line.close()

    results = results_of(tmp_path / "server")
    rounds = results["rounds"]["FedOTP"]
    present = [record["uploaded"] for record in rounds]
    print("Seconds of each round:", [round(record["seconds"], 1) for record in rounds])
    print("Broken connections:", sum(line.breaks for line in lines.values()))
    missed = [number for number, clients in enumerate(present, 1) if clients != ["0", "1", "2", "3"]]
    assert missed in ([2], [2, 3])  # Flower waits up to 20 s between its tries to reconnect
    assert all(present[number - 1] == ["0", "1", "2"] for number in missed)
    assert results["absent"] == []
    assert all(line.losses and line.breaks for line in lines.values())
    monkeypatch.setattr("fed.federation.loop.select", lambda _, __, ___, number: present[number - 1])
    assert simulate(machines.data, backbone, tmp_path / "simulation", *keys)["methods"] == results["methods"]
    assert_same_tensors(tmp_path / "server", [tmp_path / name for name in names], tmp_path / "simulation")
