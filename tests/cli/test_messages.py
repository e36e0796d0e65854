"""Each ending says its cause in one line, and long work is never silent."""

import errno
import os
import subprocess
import sys

import pytest
import torch

import fed
from fed.cli.main import main
from fed.settings.config import resolve
from fed.utils import progress
from fed.utils.errors import ending_cleanly
from fed.utils.files import write_bytes
from support import ROOT, arguments


def test_no_train_gives_the_real_runs_refusals(train, images, backbone, tmp_path, refusal):
    def check(folder, *keys):
        return refusal(main, arguments(images, backbone, tmp_path / folder, "--no-train", *keys))

    train("run")
    assert "FED.ROUNDS is 3 there and 4 here" in check("run", "FED.ROUNDS", 4)
    assert "cannot write to" in check("run/log.txt/below")


def test_a_full_disk_names_the_file_the_cause_and_the_cure(tmp_path, monkeypatch, refusal):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    line = refusal(ending_cleanly()(write_bytes), tmp_path / "config.yaml", b"")
    assert f"{tmp_path / 'config.yaml'} (No space left on device); free some space there" in line


def test_a_closed_pipe_says_nothing():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "fed", "--help"], cwd=ROOT, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("module", ["yaml", "torch"])
def test_ctrl_c_while_a_library_loads_gives_one_line(module):
    program = f"""
import sys
class Interrupting:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                raise KeyboardInterrupt
            except KeyboardInterrupt:
                raise ImportError("as a compiled library reports it")
sys.meta_path.insert(0, Interrupting())
from fed.cli.main import main
main(["train", "--trainer", "COTE", "--dataset", "demo"])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "fedprompt: interrupted; run the same command to carry on\n")


def test_away_from_a_terminal_long_work_logs_a_line_now_and_then(monkeypatch, caplog):
    clock = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    caplog.set_level("INFO", "fed")
    for _ in progress.progress("Reading", "image", range(4)):
        clock[0] += 1
    assert not caplog.messages
    for _ in progress.progress("Reading", "image", range(70)):
        clock[0] += 1
    assert [line.partition(",")[0] for line in caplog.messages] == [f"Reading: image {at} of 70" for at in (5, 35, 65)]


def test_a_run_starts_from_an_export(train, tmp_path):
    train("first", "FED.FINETUNE_EPOCHS", 1)
    main(["export", str(tmp_path / "first"), str(file := tmp_path / "one.safetensors"), "--client", "1"])
    train("second", "MODEL.INIT_WEIGHTS", file, "OPTIM.LR", 0)
    torch.testing.assert_close(
        fed.Run(tmp_path / "second").prompt().context, fed.Run(tmp_path / "first").prompt(1).context
    )


@pytest.mark.parametrize(("adapter", "cure"), [("TENT", {"TTA.TENT.STEPS": 2}), ("PL", {"TTA.PL.BATCH_SIZE": 1})])
def test_predict_refuses_a_stream_that_it_would_leave_unadapted(train, tmp_path, images, adapter, cure):
    train("run")
    run, some = fed.Run(tmp_path / "run"), sorted(images.glob("cat/*"))[:3]
    with pytest.raises(fed.UserError, match=f"{adapter} would leave these 3 images unadapted.*{next(iter(cure))}"):
        run.predictor(adapter=adapter).predict(some)
    assert run.predictor(adapter=adapter, settings=cure).predict(some)[-1] != run.predictor().predict(some)[-1]


def test_the_keys_of_dassls_own_trainers_are_accepted():
    named = {"TRAINER.NAME": "CoOp", "DATASET.NAME": "demo"}
    assert resolve(named | {"TRAINER.MCD.N_STEP_F": 4, "TRAINER.FIXMATCH.STRONG_TRANSFORMS": ()}) == resolve(named)
