"""The server rules, against Flower's strategies on the same uploads."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fed import SERVER_REGISTRY
from fed.federation.messages import Message
from fed.settings.keys import default_values
from fed.settings.values import nest, node
from fed.testing.servers import ServerContract
from support import server_over, stored_tensors


class TestOurRules(ServerContract):
    ours = True


def ours(name, shared, **options):
    rule = SERVER_REGISTRY.get(name)()
    values = default_values() | {f"{rule.config_node()}.{key}": value for key, value in options.items()}
    rule.options = node(nest(values), rule.config_node())
    return server_over(shared, rule)


def flowers_reply(tensors, examples):
    from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict

    content = RecordDict({"arrays": ArrayRecord(tensors), "metrics": MetricRecord({"num-examples": examples})})
    return Message(content=content, metadata=Metadata(1, "reply", 2, 1, "order", "", 0.0, 1e9, "train"))


@pytest.mark.parametrize("clients", [4, 5])
@pytest.mark.parametrize(
    ("name", "options", "flowers_options"),
    [
        ("FedAvg", {}, {}),
        ("FedAvgM", {"LR": 0.7, "MOMENTUM": 0.8}, {"server_learning_rate": 0.7, "server_momentum": 0.8}),
        ("FedAdam", {"LR": 0.05, "BETA1": 0.8, "TAU": 0.01}, {"eta": 0.05, "beta_1": 0.8, "tau": 0.01}),
        ("FedMedian", {}, {}),
    ],
)
def test_six_rounds_equal_flowers(name, options, flowers_options, clients):
    from flwr.app import ArrayRecord
    from flwr.serverapp import strategy

    rng = torch.Generator().manual_seed(0)
    start = {"ctx": torch.randn(3, 4, generator=rng), "bias": torch.randn(2, generator=rng)}
    server, theirs, current = ours(name, start, **options), getattr(strategy, name)(**flowers_options), start
    for number in range(1, 7):
        uploads = [
            ({key: one + 0.1 * torch.randn(one.shape, generator=rng) for key, one in current.items()}, 1 + 7 * client)
            for client in range(clients)
        ]
        as_numpy = {key: one.numpy() for key, one in current.items()}
        theirs.current_arrays = as_numpy if name == "FedAdam" else ArrayRecord(current)  # as its configure_train does
        merged, _ = theirs.aggregate_train(number, [flowers_reply(*upload) for upload in uploads])
        current = {key: one.float() for key, one in merged.to_torch_state_dict().items()}
        server.start(number)
        server.merge({str(at): Message(tensors, {"examples": size}) for at, (tensors, size) in enumerate(uploads)})
        torch.testing.assert_close(server.shared, current, rtol=0, atol=2e-6)
    assert not torch.allclose(current["ctx"], start["ctx"], atol=0.01)


@given(st.lists(st.tuples(st.integers(1, 10_000), st.floats(-1e3, 1e3, width=32)), min_size=1, max_size=12))
def test_the_median_is_numpys_whatever_the_sizes(drawn):
    server = ours("FedMedian", {"ctx": torch.zeros(1)})
    server.merge({str(at): Message({"ctx": torch.tensor([x])}, {"examples": n}) for at, (n, x) in enumerate(drawn)})
    assert server.shared["ctx"].item() == pytest.approx(np.median([x for _, x in drawn]), abs=1e-4)


def test_one_key_chooses_the_rule_for_a_trainer_with_a_server_of_its_own(train, tmp_path, capsys):
    def learned(name, *keys):
        results = train(name, "PROTOCOL", "official", *keys, trainer="pFedMoAP")
        return stored_tensors(tmp_path / name)["pFedMoAP/checkpoint.safetensors:ctx"], results["notes"]

    plain, _ = learned("plain", "SERVER.FEDADAM.LR", 0.5)
    assert "Not used: SERVER.FEDADAM.LR, since FED.SERVER is FedAvg" in capsys.readouterr().out
    torch.testing.assert_close(learned("none", "FED.SERVER", "FedAvgM", "SERVER.FEDAVGM.MOMENTUM", 0)[0], plain)
    moved, notes = learned("momentum", "FED.SERVER", "FedAvgM")
    assert (moved - plain).abs().max() > 0.01
    assert "pFedMoAP: the server's rule was FedAvgM." in notes


def test_noise_reaches_a_rule_that_needs_only_the_mean(train, tmp_path):
    keys = ["FED.SERVER", "FedAvgM", "FED.DP_CLIP", 0.1, "FED.DP_NOISE", 2]
    assert all(train(name, *keys)["epsilon"] for name in "ab")
    one, other = (stored_tensors(tmp_path / name)["PromptFL/checkpoint.safetensors:rule/ctx"] for name in "ab")
    assert (one - other).std() > 0.05
