"""A user's own classes: the examples, the two ways of finding them, and their contract tests."""

import json
import os
import re
import subprocess
import sys

import pytest

import support
from fed import TRAINER_REGISTRY
from fed.cli.main import main
from fed.settings import extensions
from support import ROOT

EXAMPLES = [ROOT / "examples" / name for name in ("shifted_trainer.py", "mean_adapter.py", "digits_dataset.py")]
IMPORTS = [f"--import={file}" for file in EXAMPLES]


@pytest.fixture(autouse=True)
def forgetting(registering, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(extensions, "searched_groups", set(extensions.searched_groups))
    yield
    extensions.IMPORTED.clear()


def test_the_examples_run_together_with_their_own_keys(backbone, tmp_path, capsys):
    keys = ["TRAINER.SHIFTED.N_CTX", 2, "TTA.METHODS", "Mean", "PROTOCOL", "official", "DATASET.NUM_SHOTS", 2]
    runs = [
        support.train(
            "Digits",
            backbone,
            tmp_path / str(invert),
            *IMPORTS,
            *keys,
            "DATASET.DIGITS.INVERT",
            invert,
            trainer="Shifted",
        )
        for invert in (False, True)
    ]
    assert all(one["accuracy"]["disagreement"] > 0 for one in runs[0]["clients"]["Mean"].values())  # by the shift
    assert runs[0]["bytes_uploaded"] == {"Shifted": 3 * 3 * 2 * 16 * 4}
    assert runs[0]["rounds"] != runs[1]["rounds"]
    main(["list", *IMPORTS])
    assert re.search(r"^Mean +A weighted mean", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.processes
def test_a_benchmarks_own_processes_import_them_too(images, backbone, tmp_path):
    keys = {"MODEL.BACKBONE.NAME": str(backbone), "FED.ROUNDS": 1, "FED.NUM_CLIENTS": 2}
    grid = {"title": "Mine", "datasets": [str(images)], "seeds": [1], "set": keys, "methods": ["Shifted"]}
    (tmp_path / "grid.yaml").write_text(json.dumps(grid))
    main(["benchmark", str(tmp_path / "grid.yaml"), IMPORTS[0], "--jobs", "2", "--output-dir", str(tmp_path / "runs")])
    assert len(list(tmp_path.glob("runs/*/Shifted-*/*/seed1/results.json"))) == 1


def install(folder, module, source):
    (folder / f"{module}-1.dist-info").mkdir()
    (folder / f"{module}-1.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (folder / f"{module}-1.dist-info/entry_points.txt").write_text(f"[fedprompt]\nanything = {module}\n")
    (folder / f"{module}.py").write_text(source)
    sys.path.append(str(folder))
    extensions.searched_groups.clear()


def test_an_entry_point_is_found(tmp_path):
    assert "Shifted" not in TRAINER_REGISTRY.registered_names()
    install(tmp_path, "our_lab", EXAMPLES[0].read_text() + "TRAINER_REGISTRY.get('CoOp')")
    assert "Shifted" in TRAINER_REGISTRY.registered_names()


def test_what_cannot_be_imported_is_named(tmp_path, refusal):
    assert "no Python file" in refusal(main, ["list", "--import", str(tmp_path / "mine.py")])
    assert "no module no.such" in refusal(main, ["list", "--import", "no.such"])
    (tmp_path / "plain.py").write_text("import fed\nfed.ADAPTER_REGISTRY.register(type('Plain', (), {}))")
    assert "must extend fed.Adapter" in refusal(main, ["train", f"--import={tmp_path / 'plain.py'}"])
    install(tmp_path, "broken_lab", "import absent_library")
    assert re.search("of broken_lab, failed .*absent_library", refusal(main, ["list"]))


@pytest.mark.processes
def test_one_import_runs_the_contract_which_the_examples_pass_and_a_faulty_class_fails(tmp_path):
    faulty = """
from fed import ADAPTER_REGISTRY, Adapter

@ADAPTER_REGISTRY.register()
class Faulty(Adapter):
    def predict(self, model, stream):
        model.global_prompt.context.mul_(2)
        return model.clip.logits(stream.features, model.global_prompt).softmax(1), {}
"""
    (tmp_path / "faulty.py").write_text(faulty)
    command = [sys.executable, "-m", "pytest", "-p", "faulty", "-p", "no:cacheprovider", "-rA", "--tb=no", "examples"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    outcomes = set(re.findall(r"^(PASSED|FAILED|ERROR) \S+\[(\w+)\]", done.stdout, re.MULTILINE))
    assert outcomes - {("PASSED", "Faulty")} == {
        ("FAILED", "Faulty"),
        *(
            ("PASSED", name)
            for name in ("Shifted", "TwoPrompts", "ClassMeans", "Mean", "Prototypes", "Trimmed", "Digits")
        ),
    }
