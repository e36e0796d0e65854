"""Faults lose nothing. test_run.py has Ctrl-C, a folder in use and a checkpoint that is cut short."""

import errno
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import support
from support import ROOT, assert_same_run

KEYS = ["FED.CHECKPOINT_SECONDS", 0, "FED.FINETUNE_EPOCHS", 1, "FED.CLIENT_MEMORY_GB", 0, "DATALOADER.CHUNK", 2]
KEYS += ["TRAINER.ROWS", "COTE"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")
@pytest.mark.processes
def test_a_run_killed_twenty_times_across_its_stages_ends_as_an_unbroken_one(backbone, tmp_path, monkeypatch):
    images = support.write_images(tmp_path / "images", each=6)
    command = support.arguments(images, backbone, tmp_path / "unused", *KEYS, trainer="COTE")
    program = [sys.executable, ROOT / "tests/killing.py", tmp_path / "unbroken", tmp_path / "killed", *command]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    kills = subprocess.run(program, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    stages = ["set-up", "encode", "score", "train", "personalise"]
    assert Counter(kill.split()[0] for kill in kills) == dict.fromkeys(stages, 4)
    assert {f"{stage} within" for stage in stages} <= set(kills)
    (tmp_path / f"killed/PromptFL/.{'0' * 32}.partial").touch()
    monkeypatch.setenv("FEDPROMPT_CACHE", str(tmp_path / "killed cache"))
    support.train(images, backbone, tmp_path / "killed", *KEYS, trainer="COTE")
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
    assert not list((tmp_path / "killed").rglob("*.partial"))


def test_a_full_disk_names_the_file_and_the_run_carries_on_later(train_cold, tmp_path, monkeypatch, refusal):
    def fill_up(_):
        if not next(room, 0):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    keys = [*KEYS[:4], "TTA.METHODS", "COTE", "TTA.VIEWS", 2]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        for writes in (1, 3, 6, 9):
            room = iter(range(writes, 0, -1))
            line = refusal(train_cold, "full", *keys)
            assert f"cannot use {tmp_path}" in line and "No space left" in line and "run the same command" in line
            assert not list(tmp_path.rglob("*.partial"))
    train_cold("full", *keys)
    train_cold("unbroken", *keys)
    assert_same_run(tmp_path / "unbroken", tmp_path / "full")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_log_that_cannot_be_written_ends_the_run_with_one_line(train, tmp_path, refusal):
    train("run", trainer="ZeroshotCLIP")
    (tmp_path / "run/log.txt").unlink()
    (tmp_path / "run/log.txt").symlink_to("/dev/full")
    assert "No space left" in refusal(train, "run", trainer="ZeroshotCLIP")


def test_one_changed_byte_is_named_in_a_checkpoint_and_mended_in_the_cache(train_cold, tmp_path, refusal, capsys):
    def damage(file):
        content = file.read_bytes()
        file.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])

    keys = ["FED.ROUNDS", 1, "FED.FINETUNE_EPOCHS", 1, "TTA.METHODS", "TPT", "TTA.VIEWS", 2]  # so that views are cached
    train_cold("first", *keys)
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        damage(file)
    assert train_cold("second", *keys)["images_encoded"] > 0
    assert "is damaged; its features will be computed again" in capsys.readouterr().out
    learned = [support.stored_tensors(tmp_path / name) for name in ("first", "second")]
    assert all(tensor.allclose(learned[1][name], atol=1e-5) for name, tensor in learned[0].items())
    (tmp_path / "first/results.json").unlink()
    damage(tmp_path / "first/PromptFL/checkpoint.safetensors")
    assert "PromptFL/checkpoint.safetensors is missing or damaged (its checksum" in refusal(train_cold, "first", *keys)
