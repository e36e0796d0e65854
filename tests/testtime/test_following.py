"""Adapters follow any trainer that gives what they need, and are refused before training by any other."""

import math

import pytest
import torch
from torch import nn

from fed import ADAPTER_REGISTRY, TRAINER_REGISTRY, Adapter, Predictor, Prompt, Trainer
from fed.cli.main import main
from fed.testtime.hook import Hook
from fed.utils.tensor_files import read_tensors
from support import CLASSES, FEW_ITERATIONS

pytestmark = pytest.mark.usefixtures("registering")
SMALL = ["PROTOCOL", "official", "FED.PARTITION", "dirichlet", "FED.ROUNDS", 2, "FED.FINETUNE_EPOCHS", 1]
SMALL += [*FEW_ITERATIONS, "TRAINER.PFEDMOAP.GATE_HEADS", 2]
ROUTING_ALONE = ["TTA.COTE.HIGH_LR", 0, "TTA.COTE.LOW_LR", 0]


def adapter(predict, **members):
    return ADAPTER_REGISTRY.register(type("Mine", (Adapter,), {"predict": predict, **members})).__name__


def by_prompts(self, model, stream):
    """As the first release's docs showed it."""
    shared, own = (model.clip.logits(stream.features, one) for one in (model.global_prompt, model.local_prompt))
    return (shared.softmax(1) + own.softmax(1)) / 2, {}


def by_logits(self, model, stream):
    return model.logits(stream).softmax(1), {}


class Context(Trainer):
    def build(self):
        self.ctx = nn.Parameter(0.02 * torch.randn(2, 16))
        self.other = nn.Parameter(torch.randn(16, generator=torch.Generator().manual_seed(0)))
        self.register_buffer("seen", torch.zeros(()))

    def prompt(self, classes):
        return Prompt(self.ctx, classes.names)


def trainer(**members):
    return TRAINER_REGISTRY.register(type("Theirs", (Context,), members)).__name__


@pytest.fixture
def models(monkeypatch):
    """Each model that an adapter was given in scoring, with its stream."""
    given, run = [], Hook.run
    monkeypatch.setattr(Hook, "run", lambda hook, *all: given.append(all[:2]) or run(hook, *all))
    return given


@pytest.mark.parametrize("name", ["FedCSAP", "FedCoCoOp", "FedMaPLe", "FedOTP", "pFedMoAP"])
def test_adapters_of_logits_follow_a_trainer_with_no_prompt(train, tmp_path, images, models, name):
    adapters = f"Blend,COTE,{adapter(by_logits, needs=())}" + (",StatA,ZERO" if name in ("FedOTP", "pFedMoAP") else "")
    results = train("run", *SMALL, *ROUTING_ALONE, "TTA.METHODS", adapters, trainer=name)
    assert results["clients"]["Mine"] == results["clients"][f"{name}+FT"]
    stream, clients = models[0][1], [model for model, _ in models[:3]]
    found = {which: [model.logits(stream, which) for model in clients] for which in ("global", "local")}
    assert all(logits.equal(found["global"][0]) for logits in found["global"])
    assert not found["local"][0].equal(found["local"][1])

    # A run folder and an export give the adapter the same two models again.
    main(["export", str(tmp_path / "run"), str(tmp_path / "one.safetensors"), "--client", "1"])
    for source, choice in (("run", {"client": 1}), ("one.safetensors", {})):
        Predictor(tmp_path / source, adapter="Blend", **choice).predict(images / "cat/0.png")
        for which, of_clients in found.items():
            assert any(torch.allclose(models[-1][0].logits(stream, which), one, atol=1e-4) for one in of_clients)


def test_the_global_model_of_fedotp_has_the_shared_prompt_twice(train, tmp_path, images, refusal):
    train("run", *SMALL, trainer="FedOTP")
    main(["export", str(tmp_path / "run"), str(file := tmp_path / "global.safetensors")])
    tensors = read_tensors(file)[0]
    shared = read_tensors(tmp_path / "run/FedOTP/checkpoint.safetensors")[0]["ctx"]
    assert tensors["trained/local_ctx"].equal(shared) and tensors["trained/ctx"].equal(shared)
    train("personal", *SMALL, trainer=trainer(personal=("other",)))
    assert "no global model; name one with --client" in refusal(
        main, ["predict", str(tmp_path / "personal"), str(images)]
    )


def own_logits(self, classes, batch):
    return Context.logits(self, classes, batch) + 5 * self.other[: len(CLASSES)]


@pytest.mark.parametrize(
    ("members", "keys", "words"),
    [
        ({"personal": ("other",)}, ["TTA.METHODS", "Blend"], "Blend needs a global model, which Theirs does not have"),
        ({"personal": ("other",)}, ["TTA.METHODS", "Mine"], "Mine needs a global model, which Theirs does not have"),
        ({}, ["TTA.METHODS", "COTE", "FED.MODE", "local"], "which Theirs (local) does not have"),
        ({"logits": own_logits}, ["TTA.METHODS", "Mine"], "Mine.predict scores by a prompt alone"),
        ({"logits": own_logits, "prompt": lambda *_: None}, ["TTA.METHODS", "ZERO"], "ZERO needs class features"),
    ],
)
def test_a_trainer_that_lacks_something_is_refused_before_training(train, tmp_path, refusal, members, keys, words):
    adapter(by_prompts)
    if "prompt" in members:
        members = members | {"logits": lambda self, classes, batch: batch.features[:, :6] * self.other[:6]}
    assert words in refusal(train, "run", *SMALL, *keys, trainer=trainer(**members))
    assert not (tmp_path / "run").exists()


def count(self, classes, batch, labels):
    self.seen += len(batch)


def test_a_buffer_spoils_the_global_model_only_if_it_reaches_the_prompt(train, refusal):
    keys = [*SMALL, "TTA.METHODS", adapter(by_prompts)]
    assert "Mine" in train("counting", *keys, trainer=trainer(end_round=count))["methods"]
    shifted = trainer(end_round=count, prompt=lambda self, classes: Prompt(self.ctx + self.seen / 1e3, classes.names))
    assert "Mine needs a global model" in refusal(train, "shifted", *keys, trainer=shifted)


def test_tent_at_rate_zero_scores_as_a_trainer_with_logits_of_its_own(train):
    keys = [*SMALL, "TTA.METHODS", "TENT", "TTA.TENT.LR", 0]
    scores = train("run", *keys, trainer=trainer(logits=own_logits))["clients"]
    assert scores["TENT"] == scores["Theirs+FT"]


def test_fine_tuning_leaves_the_global_deep_prompts_alone(train, models):
    def prompt(self, classes):
        return Prompt(self.ctx, classes.names, deep=self.other.view(1, 1, 16))

    train("run", *SMALL, "TTA.METHODS", adapter(by_prompts), trainer=trainer(prompt=prompt))
    (first, _), (second, _), _ = models
    assert first.global_prompt.deep.equal(second.global_prompt.deep)
    assert not first.global_prompt.deep.equal(first.local_prompt.deep)


def test_a_reading_that_is_no_number_is_stored_as_missing(train, tmp_path, images, capsys):
    def predict(self, model, stream):
        odd = math.nan if len(stream) == 2 else 7
        return by_logits(self, model, stream)[0], {"never": torch.tensor(math.inf), "odd": odd}

    results = train("run", *SMALL, "TTA.METHODS", adapter(predict), "TTA.STREAM_LENGTH", 2)
    scores = [score for streams in results["clients"]["Mine"].values() for score in streams.values()]
    assert {(score["never"], score["odd"]) for score in scores} == {
        (None, 7 if one["total"] % 2 else None) for one in scores
    }
    for command in (["predict", tmp_path / "run", images / "cat", "--adapter", "Mine"], ["inspect", tmp_path / "run"]):
        main(list(map(str, command)))
    assert "never: missing" in capsys.readouterr().out
    main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "page.html")])


def test_clients_share_apart_for_each_stream_and_piece_in_an_order_that_the_seed_fixes(train):
    def combine(self, client, shares):
        order = torch.tensor(int("1" + "".join(shares)))
        return {
            "others": sum(one["size"] for name, one in shares.items() if name != client) + torch.tensor(0),
            "order": order,
        }

    name = adapter(
        lambda self, model, stream: (by_logits(self, model, stream)[0], model.received),
        share=lambda self, model, stream: {"size": torch.tensor(len(stream))},
        combine=combine,
    )
    whole, again = (train(folder, "TTA.METHODS", name)["clients"]["Mine"] for folder in "ab")
    assert whole == again
    assert len({score["order"] for streams in whole.values() for score in streams.values()}) > 1
    pieces = train("pieces", "TTA.METHODS", name, "TTA.STREAM_LENGTH", 1)["clients"]["Mine"]
    for client, streams in whole.items():
        for stream, score in streams.items():
            sizes = [of[stream]["total"] for other, of in whole.items() if other != client]
            assert score["others"] == sum(sizes)
            beside = sum(min(size, score["total"]) for size in sizes)  # the images that arrive with one of its own
            assert pieces[client][stream]["others"] == pytest.approx(beside / score["total"])


SHARING = {"share": lambda *_: {}, "combine": lambda *_: {}}


@pytest.mark.parametrize(
    ("predict", "members", "keys", "words"),
    [
        (lambda *given: by_logits(*given)[0], {}, [], "Mine.predict returned a tensor"),
        (lambda *given: (by_logits(*given)[0][:, :2], {}), {}, [], "a probability for each image and class"),
        (lambda _, model, stream: (model.logits(stream), {}), {}, [], "Mine.predict returned scores that are no prob"),
        (lambda *given: (by_logits(*given)[0] * math.nan, {}), {}, [], "Mine.predict gave NaN"),
        (lambda *given: (by_logits(*given)[0], {"all": [1, 2]}), {}, [], "returned a list as the reading all"),
        (lambda _, model, stream: model.logits(stream.features), {}, [], "a model scores a stream"),
        (lambda _, model, stream: model.logits(stream, "gobal"), {}, [], "did you mean global?"),
        (lambda _, model, stream: model.logits(model.training_images), {}, [], "only calibrate gets"),
        (by_logits, {"needs": ("promt",)}, [], "Mine.needs, 'promt'; did you mean prompt?"),
        (by_logits, {"calibrate": lambda *_: {"count": 3}}, [], "Mine.calibrate returned an int under 'count'"),
        (by_logits, {"share": lambda *_: {}}, [], "only one of share and combine"),
        (by_logits, SHARING | {"share": lambda *_: None}, [], "Mine.share returned None"),
        (by_logits, SHARING | {"combine": lambda *_: {"a": torch.tensor(math.nan)}}, [], "Mine.combine gave NaN in a"),
        (by_logits, SHARING, ["FED.DP_CLIP", 1, "FED.DP_NOISE", 1], "Mine shares at test time, which noise"),
        (by_logits, SHARING, ["PROTOCOL", "coop_base2new", "FED.PARTITION", ""], "Mine shares between clients"),
    ],
)
def test_an_adapters_mistake_gets_one_line_that_names_it(train, refusal, predict, members, keys, words):
    assert words in refusal(train, "run", *SMALL, "TTA.METHODS", adapter(predict, **members), *keys)


def test_sharing_is_refused_by_name_across_machines_and_in_a_prediction(train, tmp_path, images, backbone, refusal):
    train("run", *SMALL, "TTA.METHODS", name := adapter(by_logits, **SHARING))
    assert "Mine needs the other clients" in refusal(
        main, ["predict", str(tmp_path / "run"), str(images), "--adapter", name]
    )
    server = ["server", "--insecure", "--sites", "a,b", "--trainer", "PromptFL", "--backbone", str(backbone)]
    assert "Mine uploads what it sees in test images" in refusal(main, [*server, "TTA.METHODS", name])
