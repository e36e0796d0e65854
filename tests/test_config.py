import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed import TRAINER_REGISTRY, UserError
from fed._config import presets, resolve
from fed._keys import all_options
from fed._yaml import flatten, read_yaml
from support import ROOT

NAMED = {"TRAINER.NAME": "COTE", "DATASET.NAME": "CIFAR100"}


def test_later_layers_win():
    paper = resolve(NAMED)
    assert (paper.FED.ROUNDS, paper.FED.FINETUNE_EPOCHS, paper.TTA.VIEWS, paper.OPTIM.LR) == (100, 5, 64, 0.002)
    assert resolve(NAMED, "cpu").TTA.VIEWS == 8
    assert resolve(NAMED | {"DATASET.NAME": "Demo"}).FED.NUM_CLIENTS == 10
    assert resolve(NAMED | {"DATASET.NAME": "Demo", "FED.NUM_CLIENTS": "7"}, "cpu").FED.NUM_CLIENTS == 7


def test_the_demo_keeps_its_own_backbone_under_every_preset():
    for preset in presets(TRAINER_REGISTRY.get("COTE")):
        assert resolve(NAMED | {"DATASET.NAME": "Demo"}, preset).MODEL.BACKBONE.NAME == ""


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("OPTIM.LR", "1", 1.0),
        ("OPTIM.LR", "2e-3", 0.002),
        ("USE_CUDA", "false", False),
        ("SEED", "0", 0),
        ("SEED", "07", 7),
        ("OUTPUT_DIR", "2026", "2026"),
        ("TTA.COTE.D_MAX", "1/k", "1/k"),
        ("INPUT.RRCROP_SCALE", "[0.5, 1]", (0.5, 1)),
    ],
)
def test_text_takes_the_type_of_its_key(key, text, value):
    found = flatten(resolve(NAMED | {key: text}))[key]
    assert (found, type(found)) == (value, type(value))


@given(
    key=st.sampled_from(sorted(all_options())), text=st.text(max_size=8) | st.sampled_from(["1e999", "None", "{[]}"])
)
def test_any_override_is_taken_in_its_type_or_refused_in_one_line(key, text):
    try:
        value = flatten(resolve(NAMED | {key: text}))[key]
    except UserError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert type(value) is type(all_options()[key].default)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_windows_saves_it(tmp_path, encoding):
    text = "# café\nOPTIM:\n  LR: 1e-3\nTTA:\n  METHODS: [COTE]\nINPUT:\n  RRCROP_SCALE: (0.5, 1.0)\nFED:\n"
    (tmp_path / "mine.yaml").write_text(text, encoding, newline="\r\n")
    cfg = resolve(NAMED | read_yaml(tmp_path / "mine.yaml"))
    assert (cfg.OPTIM.LR, cfg.TTA.METHODS, cfg.INPUT.RRCROP_SCALE) == (0.001, "COTE", (0.5, 1.0))


def test_every_preset_resolves():
    for name in TRAINER_REGISTRY.registered_names():
        for preset in presets(TRAINER_REGISTRY.get(name)):
            assert name == resolve(NAMED | {"TRAINER.NAME": name}, preset).TRAINER.NAME


def test_every_key_is_documented():
    documented = set(re.findall(r"`([A-Z_.0-9]+)`", "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))))
    assert not set(all_options()) - documented


def test_a_users_class_may_take_one_of_our_names_but_not_twice(registering):
    mine = TRAINER_REGISTRY.register(type("CoOp", (), {}))
    assert TRAINER_REGISTRY.get("CoOp") is mine
    with pytest.raises(KeyError, match="already registered"):
        TRAINER_REGISTRY.register(type("CoOp", (), {}))
