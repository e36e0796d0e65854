import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from yacs.config import CfgNode

from fed import Classes, Datum, Prompt, Trainer
from fed.clip.features import ImageFeatures
from fed.data.images import Picture
from fed.data.streams import Example
from fed.federation.client import Client, ClientSetup
from fed.federation.coordinator import Coordinator
from fed.federation.in_process import InProcess
from fed.federation.loop import Schedule, run_rounds, select
from fed.federation.messages import Message
from fed.federation.optimisation import Optimisation, rates
from fed.federation.trainer_pool import TrainerPool
from fed.utils.seeding import generator
from support import CLASSES, server_over


def upload(examples, *values):
    return Message({"ctx": torch.tensor(values)}, {"examples": examples})


def merged(uploads, by_size=True):
    server = server_over({"ctx": torch.zeros_like(next(iter(uploads.values())).tensors["ctx"])}, by_size=by_size)
    server.merge(uploads)
    return server.shared["ctx"]


def test_fedavg_by_hand():
    uploads = {"a": upload(1, 1.0, 8.0), "b": upload(3, 5.0, 0.0)}
    assert merged(uploads).tolist() == [4, 2]
    assert merged(uploads, by_size=False).tolist() == [3, 4]


@given(st.lists(st.tuples(st.integers(1, 10_000), st.floats(-1e3, 1e3, width=32)), min_size=1, max_size=12))
def test_the_mean_lies_among_the_uploads_whatever_their_order(drawn):
    uploads = {str(number): upload(*pair) for number, pair in enumerate(drawn)}
    assert min(value for _, value in drawn) <= merged(uploads).item() <= max(value for _, value in drawn)
    assert torch.equal(merged(uploads), merged(dict(reversed(uploads.items()))))


def test_the_schedule_is_dassls():
    assert rates(0.002, 5, "cosine", warmup=1) == pytest.approx([1e-5, 2e-3, 1.8090e-3, 1.3090e-3, 6.9098e-4], rel=1e-4)
    assert rates(0.1, 2, "cosine", warmup=-1) == pytest.approx([0.1, 0.05])
    assert rates(0.1, 2, "constant") == [0.1, 0.1]


@pytest.mark.parametrize(("images", "drop_last", "sizes"), [(40, True, [32]), (40, False, [32, 8]), (5, True, [5])])
def test_the_last_partial_batch(images, drop_last, sizes):
    assert list(map(len, Optimisation(drop_last=drop_last).batches(torch.arange(images)))) == sizes


def test_a_fraction_of_the_clients_is_drawn_anew_each_round():
    clients = [f"{number:02}" for number in range(20)]
    drawn = [select(clients, 0.25, 1, number) for number in range(40)]
    assert {len(set(one)) for one in drawn} == {5}
    assert {client for one in drawn for client in one} == set(clients)
    assert drawn[0] == select(clients[::-1], 0.25, 1, 0) != select(clients, 0.25, 2, 0)
    assert len(select(clients, 0.001, 1, 0)) == 1


class Biased(Trainer):
    """A shared context, a personal bias and a buffer."""

    personal = ("bias",)

    def build(self):
        self.ctx = nn.Parameter(0.02 * torch.randn(2, 16, generator=torch.Generator().manual_seed(0)))
        self.bias = nn.Parameter(torch.zeros(len(CLASSES)))
        self.register_buffer("seen", torch.zeros(()))

    def logits(self, classes, batch):
        self.seen += len(batch.features)
        return self.clip.logits(batch.features, Prompt(self.ctx, classes.names)) + self.bias


@pytest.fixture
def make_clients(clip, images, tmp_path):
    def make(optimiser="sgd", mode="federated"):
        files = [(path, CLASSES.index(path.parent.name)) for path in sorted(images.rglob("*.png"))]
        examples = [Example(Picture.of(Datum(str(path))), label) for path, label in files]
        data = {"a": examples[10:34], "b": examples[34:42], "c": examples[50:90]}
        model = TrainerPool(Biased(clip, CfgNode()), mode)
        setup = ClientSetup(model, ImageFeatures(clip, tmp_path), Optimisation(optimiser, batch_size=8), seed=1)
        clients = {name: Client(name, own, Classes(CLASSES), setup, tmp_path / name) for name, own in data.items()}
        return clients, Coordinator(model)

    return make


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_the_loop_equals_separate_models_with_their_own_optimisers(clip, make_clients, tmp_path, optimiser):
    clients, server = make_clients(optimiser)
    run_rounds(server, InProcess(clients), Schedule(rates(0.01, 4, "cosine"), 1, 2, 0.67), tmp_path / "checkpoint")

    models = {name: Biased(clip, None) for name in clients}
    kind, extra = (torch.optim.SGD, {"momentum": 0.9}) if optimiser == "sgd" else (torch.optim.Adam, {})
    optimisers = {name: kind(model.parameters(), weight_decay=5e-4, **extra) for name, model in models.items()}
    shared = models["a"].ctx.detach().clone()
    for number in range(1, 5):
        sizes = {name: clients[name].size for name in select(list(clients), 0.67, 1, number)}
        for name, size in sizes.items():
            model, rng = models[name], generator(1, "order", name, f"round {number}")
            pictures = clients[name].pictures
            features = clients[name].setup.features(pictures)
            labels = torch.tensor([CLASSES.index(Path(picture.source).parent.name) for picture in pictures])
            model.ctx.data = shared.clone()
            optimisers[name].param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * (number - 1) / 4)) / 2
            for rows in [*rng.permutation(size).reshape(-1, 8), *rng.permutation(size).reshape(-1, 8)]:
                text = clip.text.encode_plainly(Prompt(model.ctx, CLASSES))
                logits = math.exp(3) * features[rows] @ text.T + model.bias
                optimisers[name].zero_grad()
                F.cross_entropy(logits, labels[rows]).backward()
                optimisers[name].step()
        shared = sum(size * models[name].ctx.detach() for name, size in sizes.items()) / sum(sizes.values())

    torch.testing.assert_close(server.shared["ctx"], shared, rtol=0, atol=1e-4)
    for name, model in models.items():
        torch.testing.assert_close(clients[name].personal["bias"], model.bias.detach(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("mode", "uploaded"), [("federated", {"ctx"}), ("local", set())])
def test_only_shared_parameters_leave_a_client(make_clients, tmp_path, mode, uploaded):
    class Listening(InProcess):
        heard = set()

        def call(self, *arguments):
            replies = super().call(*arguments)
            self.heard.update(name for reply in replies.values() for name in reply.tensors)
            return replies

    clients, server = make_clients(mode=mode)
    history = run_rounds(server, Listening(clients), Schedule([0.01] * 2, 1), tmp_path / "checkpoint")
    assert Listening.heard == uploaded
    assert [one["bytes"] for one in history] == [3 * 2 * 16 * 4 * len(uploaded)] * 2
    assert [client.personal["seen"] for client in clients.values()] == [48, 16, 80]


def test_a_round_goes_on_without_a_client_that_does_not_answer(make_clients, tmp_path):
    class Lossy(InProcess):
        def call(self, verb, messages):
            return super().call(verb, {name: message for name, message in messages.items() if name == "b"})

    clients, server = make_clients()
    alone = InProcess(make_clients()[0]).call(
        "fit", {"b": Message(server.shared, {"round": 1, "lr": 0.01, "epochs": 1})}
    )["b"]
    run_rounds(server, Lossy(clients), Schedule([0.01], 1), tmp_path / "checkpoint")
    assert torch.equal(server.shared["ctx"], alone.tensors["ctx"])


def test_a_checkpoint_rewrites_only_the_clients_that_changed(make_clients, tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr("fed.federation.state.write_tensors", lambda path, _: written.append(path.parent.name))
    clients, server = make_clients()
    run_rounds(server, InProcess(clients), Schedule([0.01] * 5, 1, 1, 0.3, 0), tmp_path / "each round")
    assert written == [select(list(clients), 0.3, 1, number)[0] for number in range(1, 6)]
    written.clear()
    clients, server = make_clients()
    run_rounds(server, InProcess(clients), Schedule([0.01] * 5, 1, checkpoint_seconds=1e6), tmp_path / "at the end")
    assert sorted(written) == ["a", "b", "c"]


def test_dassls_default_schedule_and_warm_up():
    assert rates(0.3, 5, "single_step", 3, 0.5, "linear") == pytest.approx([1e-5, 0.1, 0.2, 0.3, 0.3])


def test_by_client_a_rate_falls_only_in_the_rounds_that_draw_its_client(tmp_path):
    given = {name: [] for name in "abcd"}

    class Recording:
        clients, away, stop_at = list(given), [], 5

        def call(self, verb, messages):
            for name, message in messages.items() if verb == "fit" else ():
                if message.values["round"] == self.stop_at:
                    raise KeyboardInterrupt
                given[name].append(message.values["lr"])
            return {name: Message(one.tensors, {"round": 0, "examples": 1}) for name, one in messages.items()}

    schedule, clients = Schedule(range(10, 0, -1), 1, fraction=0.5, checkpoint_seconds=0, by_client=True), Recording()
    with pytest.raises(KeyboardInterrupt):
        run_rounds(server_over({"ctx": torch.zeros(1)}), clients, schedule, tmp_path / "checkpoint")
    clients.stop_at = None
    run_rounds(server_over({"ctx": torch.zeros(1)}), clients, schedule, tmp_path / "checkpoint")
    assert sum(map(len, given.values())) == 20
    assert all(own == list(range(10, 10 - len(own), -1)) for own in given.values())
