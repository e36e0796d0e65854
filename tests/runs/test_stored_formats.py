"""What an earlier release stored opens in this one. Fixtures are never rewritten: a new format gets new ones."""

import json
import shutil
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

import support
from fed import Predictor
from fed.cli.main import main
from fed.federation.client import Client
from fed.utils.files import FORMAT

FIXTURES = support.ROOT / "tests/fixtures"
KEYS = ["PROTOCOL", "official", "FED.PARTITION", "domain", "FED.ROUNDS", 2, "TRAINER.ROWS", "COTE,FedOTP"]


def write_fixed_backbone(folder):
    """Its weights come from whole-number arithmetic, so that no library's random generator can change them."""
    file = support.write_backbone(folder) / "open_clip_model.safetensors"
    weights = {}
    for name, tensor in load_file(file).items():
        numbers = torch.arange(tensor.numel()) + zlib.crc32(name.encode()) % 1000
        centre = 3 if name == "logit_scale" else 1 if "ln_" in name and name.endswith("weight") else 0
        weights[name] = centre + ((numbers * numbers * 7919 % 1021 - 510) / 2048).view(tensor.shape)
    save_file(weights, file)
    return folder


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_fixed_backbone(tmp_path_factory.mktemp("fixed") / "tiny")


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "stored")


def test_a_run_and_its_export_predict_as_they_did(stored, weights):
    expected = json.loads((stored / "predictions.json").read_text())["predictions"]
    for source, choice in (("run", {"client": 1}), ("export.safetensors", {})):
        found = Predictor(stored / source, backbone=weights, **choice).predict(FIXTURES / "images", top_k=2)
        for one, then in zip(found, expected, strict=True):
            assert dict(one.top) == pytest.approx({top["label"]: top["probability"] for top in then["top"]}, abs=1e-4)


def test_a_run_is_scored_again_with_no_training_and_is_inspected_and_reported(stored, weights, monkeypatch, capsys):
    run = stored / "run"
    before = json.loads((run / "results.json").read_text())
    main(["inspect", str(run), "--backbone", str(weights)])
    main(["report", str(run)])
    shown = capsys.readouterr().out
    assert "Words nearest" in shown and shown.count(f"{before['methods']['FedOTP']['avg']:.2f}") >= 2
    for file in (run / "results.json", *run.rglob("scores-*")):
        file.unlink()
    monkeypatch.setattr(Client, "take_steps", lambda *_: pytest.fail("trained again"))
    after = support.train(FIXTURES / "images", weights, run, *KEYS, trainer="COTE")
    assert (after["methods"], after["rounds"]) == (before["methods"], before["rounds"])
