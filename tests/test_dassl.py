"""The plug-in, inside a real CoOp checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fed._cli import main
from support import ROOT, SHARED, assert_same_run, needs_shared

COOP, DASSL = os.environ.get("COOP_CHECKOUT"), os.environ.get("DASSL_CHECKOUT")
pytestmark = [
    needs_shared,
    pytest.mark.skipif(
        not (COOP and DASSL),
        reason="set COOP_CHECKOUT and DASSL_CHECKOUT to clones of KaiyangZhou/CoOp and Dassl.pytorch",
    ),
]
SMALL = ["PROTOCOL", "BRFL", "FED.NUM_CLIENTS", "4", "FED.ROUNDS", "2", "TTA.VIEWS", "2"]


@pytest.fixture
def coop(tmp_path, backbone):
    checkout = shutil.copytree(COOP, tmp_path / "CoOp", ignore=shutil.ignore_patterns(".git"))
    shutil.copytree(SHARED / "data/eurosat", tmp_path / "data/eurosat", copy_function=shutil.copyfile)
    (tmp_path / "data/eurosat").chmod(0o755)
    source = (checkout / "train.py").read_text()

    def run(*extra, script="train.py", before="import argparse"):
        (checkout / "train.py").write_text(source.replace(before, f"import fed.dassl\n{before}", 1))
        flags = ["--root", tmp_path / "data", "--dataset-config-file", "configs/datasets/eurosat.yaml", "--seed", 1]
        flags += ["--backbone", backbone, "--output-dir", tmp_path / "runs/seed1"]
        command = [sys.executable, script, *map(str, [*(flags if script == "train.py" else ()), *extra])]
        paths = os.pathsep.join([str(Path(DASSL).resolve()), str(ROOT), os.environ.get("PYTHONPATH", "")])
        return subprocess.run(
            command, cwd=checkout, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
        )

    return run


def test_cote_runs_on_coops_own_dataset_and_coop_parses_the_log(coop, tmp_path):
    assert coop("--trainer", "COTE", *SMALL, "FED.NUM_CLIENTS", 1).returncode == 2  # which leaves a log behind
    done = coop("--trainer", "COTE", *SMALL, "OPTIM.LR", "0.0003")
    assert done.returncode == 0, done.stderr
    assert "PromptFL+FT" in done.stdout
    run = tmp_path / "runs/seed1"
    results, record = (json.loads((run / name).read_text()) for name in ("results.json", "run.json"))
    assert list(results["methods"]) == ["ZeroshotCLIP", "PromptFL", "PromptFL+FT", "COTE"]
    assert record["class_lists"][0]["template"] == "a centered satellite photo of {}."
    # Dassl's default optimiser gives way to ours, but its default rate was asked for by name.
    assert "OPTIM.NAME" not in record["settings"]
    assert record["settings"]["OPTIM.LR"] == 0.0003

    (run / "results.json").unlink()
    (run / "log.txt").write_text("as a killed run leaves it\n")
    assert coop("--trainer", "COTE", *SMALL, "OPTIM.LR", "0.0003", before="def print_args").returncode == 0
    parsed = coop(tmp_path / "runs", script="parse_test_res.py")
    assert f"accuracy: {results['methods']['COTE']['avg']:.2f}%" in parsed.stdout


def test_base_to_new_takes_coops_own_few_shot_draw(coop, tmp_path, backbone):
    keys = ["PROTOCOL", "base2new", "FED.ROUNDS", 2, "TRAINER.ROWS", "FedCoOp,FedCSAP"]
    done = coop("--trainer", "FedCSAP", *keys)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "data/eurosat/split_fewshot/shot_8-seed_1.pkl").exists()
    flags = ["--trainer", "FedCSAP", "--dataset", "eurosat", "--root", SHARED / "data", "--backbone", backbone]
    main(list(map(str, ["train", *flags, "--seed", 1, "--output-dir", tmp_path / "ours", *keys])))
    assert_same_run(tmp_path / "runs/seed1", tmp_path / "ours")


def test_the_hosts_own_trainer_wins_though_it_registers_later(coop):
    done = coop("--trainer", "CoOp")
    assert "trainers/coop.py" in done.stderr  # which cannot load a backbone that is a folder


def test_a_key_that_we_do_not_honour_is_refused(coop):
    done = coop(
        "--trainer", "COTE", "--config-file", "configs/trainers/CoOp/vit_b16.yaml", "OPTIM.SGD_NESTEROV", "True"
    )
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].endswith("do not honour OPTIM.SGD_NESTEROV; leave it at False")
