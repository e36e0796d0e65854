"""What a site and a server refuse of each other's messages."""

import json
from contextlib import suppress
from copy import deepcopy

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fed import UserError
from fed.federation.messages import Message
from fed.remote import site as site_module
from fed.remote import wire
from fed.remote.link import News
from fed.remote.replies import check_description, check_plain, check_scores, check_upload
from fed.remote.settings import is_published
from fed.remote.sites import Sites
from fed.remote.wire import pack, unpack
from fed.settings.keys import all_options

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
SCALARS |= st.sampled_from([-1, 0, 1, 2, 10**9, 10**400, "", "..", "\ud800", "(" * 300, "{[]: 1}", "PromptFL", "fit"])
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=8), inner), max_leaves=4)
with_fixtures = settings(max_examples=200, suppress_health_check=list(HealthCheck))


def unchecked(values, tensors=None):
    """The bytes of a message from a machine that keeps to no limit. `values` may be JSON already."""
    text = values if isinstance(values, str) else json.dumps(values)
    content = {f"tensors/{name}": tensor for name, tensor in (tensors or {}).items()}
    return safetensors.torch.save(content | {"values": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)})


def with_value(values, path, value):
    inner = values = deepcopy(values)
    for step in path[:-1]:
        inner = inner[step]
    inner[path[-1]] = value
    return values


def paths_in(values):
    items = values.items() if isinstance(values, dict) else enumerate(values) if isinstance(values, list) else ()
    return [(step, *rest) for step, inner in items for rest in [(), *paths_in(inner)]]


@pytest.fixture
def asked(network):
    """The messages of a real run to the site east, by verb. That site has since started again, with no folder."""
    network.run("FED.ROUNDS", 1, "FED.VALIDATE_EVERY", 1)
    (network.folder / "east").rename(network.folder / "before")
    network.start("east")
    return {one.values["verb"]: one for one in network.asked if one.values.get("client", "0") == "0"}


def refusal_of(network, content):
    site = network.sites["east"]
    site.ending = None
    reply = unpack(site.answer_packed(content))
    assert not reply.tensors
    return reply.values["refused"], str(site.ending)


def test_a_site_refuses_settings_past_their_limits_or_that_name_its_files(network, asked):
    for key, value, cause in [
        ("FED.LOCAL_EPOCHS", 10**9, "it must be at most 1000000"),
        ("TTA.VIEWS", 10**8, "it must be at most 10000"),
        ("RESUME", str(network.folder / "before"), "only in a simulation"),
        ("DATASET.TARGETS", "cifar10", "only in a simulation"),
        ("FED.TRAINER", "CoOp", "only in a simulation"),
        ("TRAINER.NAME", "os.system", "unknown trainer"),
        ("FED.MODE", "centralised", "all images in one place"),
    ]:
        word, error = refusal_of(network, unchecked(with_value(asked["prepare"].values, ("settings", key), value)))
        assert (word, cause in error) == ("settings", True), error
    assert [file.name for file in (network.folder / "east").iterdir()] == ["sent.jsonl"]


def test_a_server_cannot_set_a_sites_own_keys(network, asked):
    values = with_value(asked["prepare"].values, ("settings", "OUTPUT_DIR"), str(network.folder / "elsewhere"))
    assert network.sites["east"].answer(Message(values=values)) == Message()
    assert "elsewhere" not in (network.folder / "east/config.yaml").read_text()


def test_a_site_refuses_orders_that_the_settings_do_not_give(network, asked):
    fit = asked["fit"]
    for path, value, cause in [
        (("orders", "epochs"), 10**9, "less than or equal to 1000000"),
        (("orders", "epochs"), 2, "past the limit of 1 in the run's settings"),
        (("orders", "round"), 2, "past the limit of 1 in the run's settings"),
        (("orders", "lr"), 5.0, "its rate is 5"),
        (("orders", "round"), "/../../out", "orders.round is wrong"),
        (("state",), "/../../out", "state is wrong"),
        (("client",), "../../../out", "client is wrong"),
        (("method",), "../out", "a method that this run does not train"),
        (("classes",), ["a"] * 100_001, "at most 100000"),
        (("classes", 0), "a" * 1001, "past the limit of 1,000"),
    ]:
        word, error = refusal_of(network, unchecked(with_value(fit.values, path, value), fit.tensors))
        assert (word, cause in error) == ("message", True), error
    for verb in ("fit", "validate", "measure", "finish"):
        for spoil in (lambda one: one[None], lambda one: one * torch.nan, torch.Tensor.long):
            tensors = {name: spoil(one) for name, one in asked[verb].tensors.items()}
            assert refusal_of(network, unchecked(asked[verb].values, tensors))[0] == "message"
        assert "wrong keys" in refusal_of(network, unchecked(asked[verb].values))[1]
    assert not list(network.folder.glob("east/*/clients"))
    assert network.sites["east"].answer(fit).tensors.keys() == {"ctx"}


def test_a_site_loads_only_published_weights_by_the_servers_name(network, asked, monkeypatch):
    loaded = []
    monkeypatch.setattr(site_module, "backbone_of", lambda cfg, name: loaded.append(name) or network.clip)
    network.clip = type("Clip", (), {"identity": asked["describe"].values["backbone_identity"]})
    network.start("east", **{"MODEL.BACKBONE.NAME": ""})
    for name in ("hf-hub:someone/model", str(network.backbone), f"ViT-B-16:{network.backbone}", "local-dir:.", "."):
        word, error = refusal_of(network, unchecked(asked["describe"].values | {"backbone": name}))
        assert (word, "pass --backbone" in error) == ("backbone", True)
    assert (
        "classes"
        in network.sites["east"].answer(Message(values=asked["describe"].values | {"backbone": "ViT-B/16"})).values
    )
    assert loaded == ["ViT-B/16"]
    assert all(map(is_published, ["RN50", "ViT-L/14@336px", "ViT-B-32:laion2b_s34b_b79k"]))


@pytest.mark.parametrize(
    ("classes", "cause"),
    [(["a" * 1001], "1,001 characters"), (["a"] * 100_001, "past the limit of 100,000"), ("[" * 5000, "50 levels")],
    ids=["name", "count", "depth"],
)
def test_a_server_names_the_site_whose_classes_are_past_a_limit(network, classes, cause):
    content = unchecked(classes if isinstance(classes, str) else {"classes": classes, "examples": 1})
    network.tamper = lambda site, asked, reply: content if site == "north" else reply
    with pytest.raises(UserError, match=f"north: .*{cause}"):
        network.run()


def test_a_site_that_scored_nothing_is_named_in_the_table(network):
    nothing = Message(values={"PromptFL": {"correct": 0, "total": 0}})
    network.tamper = lambda site, asked, reply: nothing if (site, asked["verb"]) == ("north", "finish") else reply
    assert network.run("FED.ROUNDS", 1)["absent"] == ["north"]


def test_the_limits_of_a_message_hold_for_sending_and_for_reading(monkeypatch):
    monkeypatch.setattr(wire, "MOST_MESSAGE_BYTES", 9000)
    monkeypatch.setattr(wire, "MOST_MESSAGE_TEXT_BYTES", 3000)
    deepest = json.loads("[" * 49 + "1" + "]" * 49)
    assert unpack(pack(Message({"a": torch.ones(1500)}, {"a": deepest, "b": "b" * 1000}))).values["a"] == deepest
    for values, tensors, cause in [
        ({}, {"a": torch.ones(2251)}, "limit of 9,000"),
        ({"a": ["a" * 1000] * 3}, {}, "limit of 3,000"),
        ({"a" * 1001: 1}, {}, "limit of 1,000"),
        ({"a": [deepest]}, {}, "50 levels"),
        ({"a": 2**64}, {}, "64 bits"),
        ({"a": torch.inf}, {}, "not finite"),
    ]:
        with pytest.raises(UserError, match=f"cannot be sent .*{cause}"):
            pack(Message(tensors, values))
        with pytest.raises(UserError, match=cause):
            unpack(unchecked(values, tensors))


def test_without_keys_a_second_machine_takes_a_name_only_when_the_first_is_gone():
    class Link:
        has_keys, registered, online = False, {}, {1}

        def exchange(self, outgoing, seconds):
            replies = {str(node): pack(Message(values={"site": "north", "node": node})) for node in outgoing}
            return News({str(node): node for node in outgoing}, replies, self.online)

    sites, answered = Sites(link := Link(), ["north"]), []
    for link.online in ({1}, {1, 2}, {1, 2}, {1, 2}, {2}, {2}):
        answered.append(sites.ask({"north": Message()}, lambda _: None, 1).usable["north"].values["node"])
    assert (answered[:4], answered[-1]) == ([1] * 4, 2)


@settings(max_examples=200)
@given(st.integers(0, 200), st.binary(max_size=4), st.integers(0, 4))
def test_only_a_user_error_comes_of_damaged_bytes(at, new, length):
    content = pack(Message({"ctx": torch.ones(2, 3)}, {"verb": "fit", "orders": [1, 2.5]}))
    with suppress(UserError):
        assert isinstance(unpack(content[:at] + new + content[at + length :]).values, dict)


@settings(max_examples=100)
@given(
    st.sampled_from(["values", "tensors/ctx"]),
    st.sampled_from(["U8", "BOOL", "BF16", "F8_E4M3", "F8_E8M0", "F4", "U64", "C64", "F32"]),
    st.lists(st.sampled_from([0, 1, 2, 8, 2**62, 2**64 - 1]), max_size=3),
    st.sampled_from([0, 8]),
)
def test_only_a_user_error_comes_of_an_odd_tensor(name, dtype, shape, size):
    tensors = {"values": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}
    start = 0 if name == "values" else 2
    header = json.dumps(tensors | {name: {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}})
    with suppress(UserError):
        reply = unpack(len(header).to_bytes(8, "little") + header.encode() + b"{}      {}"[: start + size])
        check_upload(reply, {"ctx": torch.ones(2)})


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(["classes", "examples", "refused", "row"]), JSON) | JSON)
def test_only_a_user_error_comes_of_any_reply(values):
    for check in (check_plain, check_description, lambda reply: check_scores(reply, ["row"])):
        with suppress(UserError):
            check(unpack(unchecked(json.dumps(values))))


@with_fixtures
@given(st.data())
def test_a_site_answers_or_refuses_any_change_to_a_message(network, asked, data):
    message = asked[data.draw(st.sampled_from(sorted(asked)))]
    paths = [path for path in paths_in(message.values) if path[0] != "settings" or len(path) == 1]
    values = with_value(message.values, data.draw(st.sampled_from(paths)), data.draw(JSON))
    (site := network.sites["east"]).ending = None
    reply = unpack(site.answer_packed(unchecked(values, message.tensors)))
    assert ("refused" in reply.values) == isinstance(site.ending, UserError)


@with_fixtures
@given(st.data())
def test_a_site_takes_or_refuses_any_value_of_a_setting(network, asked, data):
    path = "settings", data.draw(st.sampled_from(sorted(all_options())))
    (site := network.sites["east"]).ending = None
    reply = unpack(site.answer_packed(unchecked(with_value(asked["describe"].values, path, data.draw(JSON)))))
    assert ("refused" in reply.values) == isinstance(site.ending, UserError)


def test_a_site_sends_nothing_for_a_trainer_that_it_has_not_allowed(network):
    network.start("east", trainers=["PromptFL"])
    with pytest.raises(UserError, match="east: its --trainer does not allow"):
        network.run("TRAINER.ROWS", "PromptFL,Tally")
    assert [unpack(sent).values for sent in network.received["east"]] == [{"refused": "trainer"}]
    assert "the server would train Tally;" in str(network.sites["east"].ending)


def test_a_site_trains_what_it_has_allowed_beside_zero_shot(network):
    network.start("east", trainers=["PromptFL"])
    results = network.run("TRAINER.ROWS", "ZeroshotCLIP,PromptFL")
    assert results["rounds"]["PromptFL"][-1]["clients"] == 3
