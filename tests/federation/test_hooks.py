"""A trainer's and a server's hooks, used as docs/extending.md says."""

import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fed import SERVER_REGISTRY, TRAINER_REGISTRY, Predictor, Prompt, Run, Server, Trainer
from fed.cli.main import main
from fed.runs.simulation import Simulation
from fed.runs.tensorboard import Tracker
from fed.settings.config import resolve
from fed.settings.yaml_files import read_yaml
from support import CLASSES, stored_tensors

pytestmark = pytest.mark.usefixtures("registering")
OFFICIAL = ["PROTOCOL", "official", "FED.PARTITION", "iid"]
UNEQUAL = ["FED.NUM_CLIENTS", 7]


class Plain(Trainer):
    def build(self):
        self.ctx = nn.Parameter(0.02 * torch.randn(2, 16))

    def prompt(self, classes):
        return Prompt(self.ctx, classes.names)


def mine(base=Plain, **members):
    return TRAINER_REGISTRY.register(type("Mine", (base,), members)).__name__


def with_server(**hooks):
    return {"server": lambda self: type("Own", (Server,), hooks)()}


def learned(folder, name="ctx"):
    return stored_tensors(folder)[f"Mine/checkpoint.safetensors:{name}"]


def test_each_client_of_a_cohort_knows_its_round_and_its_own_images(train):
    def start_round(self, classes, batch, labels):
        self.size = len(batch)

    def loss(self, classes, batch, labels):
        self.log("left", self.rounds - self.round)
        self.log("size", self.size)
        self.log("undefined", math.nan)
        return Plain.loss(self, classes, batch, labels)

    def end_round(self, classes, batch, labels):
        self.log("label", labels)

    name = mine(start_round=start_round, loss=loss, end_round=end_round, uses_learned_class_features=True)
    results = train("run", *OFFICIAL, *UNEQUAL, trainer=name)
    sizes, counts = list(results["training_images"].values()), results["label_counts"].values()
    mean_label = sum(int(label) * count for some in counts for label, count in some.items()) / sum(sizes)
    expected = {"size": sum(size**2 for size in sizes) / sum(sizes), "label": mean_label, "undefined": None}
    assert len(set(sizes)) > 1
    for record, left in zip(results["rounds"]["Mine"], (2, 1, 0), strict=True):
        assert record["logged"] == pytest.approx(expected | {"left": left})


def test_what_end_round_leaves_is_uploaded(train, tmp_path):
    def end_round(self, classes, batch, labels):
        self.ctx.fill_(self.round)

    train("run", *OFFICIAL, trainer=mine(end_round=end_round))
    assert learned(tmp_path / "run").unique().tolist() == [3]


def test_halving_the_gradient_before_the_step_equals_halving_the_rate(train, tmp_path):
    def before_step(self, classes, batch, labels):
        self.ctx.grad /= 2

    keys = [*OFFICIAL, "OPTIM.WEIGHT_DECAY", 0]
    train("rate", *keys, "OPTIM.LR", 0.005, trainer=mine())
    train("gradient", *keys, trainer=mine(before_step=before_step))
    torch.testing.assert_close(learned(tmp_path / "gradient"), learned(tmp_path / "rate"))


def test_a_trainers_server_updates_after_the_rule_and_deploys_to_each_client(train, tmp_path, images):
    @SERVER_REGISTRY.register()
    class Ones(Server):
        def update(self, aggregate):
            return {"ctx": torch.ones_like(aggregate["ctx"])}

    hooks = {
        "update": lambda self, aggregate: {"ctx": self.round * aggregate["ctx"] / self.rounds / 50},
        "deploy": lambda self, client: {"ctx": self.shared["ctx"].mul_(int(client))},  # in place, on its own copy
    }
    train("run", *OFFICIAL, "FED.SERVER", "Ones", trainer=mine(**with_server(**hooks)))
    run = Run(tmp_path / "run")
    found = [run.prompt(client).context.unique().item() for client in ("", 0, 1, 2)]
    assert found == pytest.approx([0.02, 0, 0.02, 0.04])


class Sums(Trainer):
    """Class means in the first exchange, and the spread around them in the second."""

    exchanges = 2

    def build(self):
        self.means = nn.Parameter(torch.zeros(len(CLASSES), 16))
        self.spread = nn.Parameter(torch.ones(()))

    def summarise(self, classes, batch, labels):
        members = F.one_hot(labels, len(CLASSES)).float()
        if self.round == 1:
            return {"features": members.T @ batch.features, "counts": members.sum(0)}
        return {"squares": (batch.features - self.means[labels]).square().sum(), "count": members.sum()}

    def solve(self, sums):
        if self.round == 1:
            self.means.copy_(sums["features"] / sums["counts"].clamp(min=1)[:, None])
        else:
            self.spread.copy_(sums["squares"] / sums["count"])

    def logits(self, classes, batch):
        return -torch.cdist(batch.features, self.means).square() / self.spread


def as_buffers(self):
    self.register_buffer("means", torch.zeros(len(CLASSES), 16))
    self.register_buffer("spread", torch.ones(()))


def test_sums_set_a_parameter_that_takes_no_gradient(train, tmp_path):
    def build(self):
        Sums.build(self)
        self.requires_grad_(False)

    train("run", *OFFICIAL, trainer=mine(Sums, build=build))
    assert learned(tmp_path / "run", "means").any()


def test_a_subclass_of_cote_takes_its_row_and_may_have_its_own_constructor(train):
    def construct(self, clip, options, classnames=()):
        TRAINER_REGISTRY.get("COTE").__init__(self, clip, options, classnames)
        self.notes.append(f"{self.rounds} rounds.")

    results = train("run", *OFFICIAL, "TTA.METHODS", "", trainer=mine(TRAINER_REGISTRY.get("COTE"), __init__=construct))
    assert list(results["methods"]) == ["ZeroshotCLIP", "Mine", "Mine+FT"]
    assert "Mine: 3 rounds." in results["notes"]


def test_sums_give_what_one_holder_of_all_images_computes(train, tmp_path, images, capsys):
    results = train("run", *OFFICIAL, "FED.FRACTION", 0.3, trainer=mine(Sums))
    assert [record["clients"] for record in results["rounds"]["Mine"]] == [3, 3]
    assert "Not used: FED.ROUNDS, since a method that learns from sums" in capsys.readouterr().out
    simulation = Simulation.load(resolve(read_yaml(tmp_path / "run/config.yaml")))
    clip, (_, examples) = simulation.clip, simulation.federation.pooled()
    pixels = torch.stack([clip.preprocess(example.picture.render()) for example in examples])
    features, labels = clip.model.encode_image(pixels, normalize=True), torch.tensor([one.label for one in examples])
    means = torch.stack([features[labels == label].mean(0) for label in range(len(CLASSES))])
    torch.testing.assert_close(learned(tmp_path / "run", "means"), means, rtol=0, atol=1e-5)
    spread = (features - means[labels]).square().sum(1).mean()
    torch.testing.assert_close(learned(tmp_path / "run", "spread"), spread, rtol=1e-3, atol=0)
    found = Predictor(tmp_path / "run").predict(images / "rose")
    assert sum(one.label == "rose" for one in found) > 10


@pytest.mark.parametrize(
    ("base", "members", "keys", "words"),
    [
        (Plain, {"logits": lambda *_: torch.zeros(3)}, [], "Mine.logits returned a tensor of float32 [3]"),
        (Plain, {"logits": lambda *_: None}, [], "Mine.logits returned None"),
        (Plain, {"loss": lambda *given: Plain.loss(*given).mean()}, [], "Mine.loss returned a tensor of float32 []"),
        (Plain, {"loss": lambda *given: Plain.loss(*given).detach()}, [], "Mine.loss has no gradient"),
        (Plain, {"loss": lambda *given: Plain.loss(*given) * math.nan}, [], "Mine.loss became NaN"),
        (Plain, {"prompt": lambda self, classes: self.ctx}, [], "Mine.prompt returned a tensor"),
        (Plain, {"prompt": lambda self, classes: Prompt(self.ctx, ("a",))}, [], "Mine.prompt has 1 texts"),
        (Plain, {"prompt": lambda self, classes: Prompt(self.ctx.T, classes.names)}, [], "must be [tokens, 16]"),
        (Plain, {"prompt": lambda *_: None}, [], "Mine has no prompt"),
        (Plain, {"features_of_classes": lambda self, _: self.ctx}, [], "Mine.features_of_classes returned"),
        (Plain, {"personal": ("gate",)}, [], "Mine.personal names ['gate']"),
        (Plain, {"own_learning_rates": lambda _: {"ctz": 0.1}}, [], "Mine.own_learning_rates names 'ctz'"),
        (Plain, {"own_learning_rates": lambda _: 0.1}, [], "Mine.own_learning_rates returned 0.1"),
        (Plain, {"start_round": lambda self, *_: self.log("note", "text")}, [], "Mine.log was given a str"),
        (Plain, {"start_round": lambda self, *_: {"ctx": self.ctx}}, [], "Mine.start_round returned a dict"),
        (
            Plain,
            {"end_round": lambda self, *_: self.ctx.fill_(math.nan).numel() and None},
            [],
            "Mine.end_round gave NaN",
        ),
        (
            Plain,
            {"end_round": lambda self, *_: setattr(self, "ctx", nn.Parameter(self.ctx))},
            [],
            "replaced a parameter",
        ),
        (
            Plain,
            {"before_step": lambda self, *_: self.ctx.grad.fill_(math.nan).numel() and None},
            [],
            "its before_step became NaN",
        ),
        (Plain, {"server": lambda _: Server}, [], "Mine.server returned a type"),
        (Plain, with_server(update=lambda *_: {}), [], "Own.update left out ctx"),
        (Plain, with_server(update=lambda *_: None), [], "Own.update returned None"),
        (Plain, with_server(update=lambda _, new: new | {"x": new["ctx"]}), [], "Own.update returned the unknown name"),
        (Plain, with_server(update=lambda _, new: {"ctx": new["ctx"] / 0}), [], "Own.update gave NaN"),
        (Plain, with_server(aggregate=lambda *_: {"ctx": torch.zeros(2)}), [], "Own.aggregate returned a tensor"),
        (
            Plain,
            with_server(send=lambda self, _: {"ctx": self.shared["ctx"].long()}),
            [],
            "Own.send returned a tensor of int64",
        ),
        (Plain, with_server(deploy=lambda *_: {"ctx": [0.0]}), [], "Own.deploy returned a list under 'ctx'"),
        (Plain, with_server(receive=lambda self, _: self.memory.update(seen=1)), [], "Own.memory"),
        (Plain, with_server(aggregate=lambda *_: {}), ["FED.SERVER", "FedMedian"], "both define aggregate"),
        (Plain, with_server(receive=lambda _, uploads: uploads), [], "Own.receive returned a dict"),
        (Plain, {"mode": "fed"}, [], "unknown Mine.mode 'fed'"),
        (
            Plain,
            {"start_round": lambda self, *_: self.register_buffer("new", self.ctx + 0)},
            [],
            "added or removed new",
        ),
        (Plain, {"prompt": lambda self, classes: Prompt(self.ctx, iter(classes.names))}, [], "as its texts"),
        (Plain, {"before_step": lambda self, *_: self.ctx.grad}, [], "Mine.before_step returned a tensor"),
        (Sums, {"build": as_buffers}, [], "Mine.solve has no parameter to set"),
        (Sums, {"build": lambda self: as_buffers(self) or Plain.build(self)}, [], "solve changed the buffer means"),
        (Plain, {"summarise": lambda *_: {}}, [], "only one of summarise and solve"),
        (Sums, {"summarise": lambda *_: [1]}, [], "Mine.summarise returned a list"),
        (Sums, {"summarise": lambda *given: {"all": given[3]}}, UNEQUAL, "on one client and"),
        (Sums, {"solve": lambda self, sums: sums}, [], "Mine.solve returned a dict"),
        (Sums, {"solve": lambda self, _: self.spread.zero_().numel() and None}, [], "Mine.logits gave NaN"),
        (Sums, {}, ["FED.DP_CLIP", 1], "Mine uploads sums"),
        (Sums, {}, ["FED.SERVER", "FedAdam"], "FedAdam.update has nothing to merge"),
    ],
)
def test_a_hooks_mistake_gets_one_line_that_names_it(train, refusal, base, members, keys, words):
    assert words in refusal(train, "run", *OFFICIAL, *keys, trainer=mine(base, **members))


def test_fedcsap_logs_its_penalty_for_tensorboard(train, tmp_path, monkeypatch):
    written = []
    writer = type("Writer", (), {"add_scalar": lambda _, *given: written.append(given)})()
    train("run", *OFFICIAL, "FED.ROUNDS", 1, trainer="FedCSAP")
    (record,) = json.loads((tmp_path / "run/results.json").read_text())["rounds"]["FedCSAP"]
    Tracker(writer).round("FedCSAP", record)
    assert 0 < record["logged"]["CRP"] <= 4 * 3  # each ordered pair of four tokens adds at most 1
    main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "page.html")])
    assert ("logged CRP/FedCSAP", record["logged"]["CRP"], 1) in written
