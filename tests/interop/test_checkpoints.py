"""Checkpoints in CoOp's format, made here as CoOp makes them, and exports. None of this needs Dassl."""

import os
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import support
from fed import UserError
from fed.cli.main import main
from fed.federation.client import Client
from fed.runs import coop_checkpoints
from fed.testtime.hook import Hook
from fed.utils.tensor_files import read_tensors
from support import CLASSES

CTX = 0.05 * torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
OFFICIAL = ["PROTOCOL", "official"]


def write_as_coop(folder, clip, ctx=CTX, epoch=7, name="", **extra):
    """In half precision, with the live scheduler and optimiser that Dassl's warm-up leaves in it."""
    parameter = torch.nn.Parameter(ctx.half())
    optimiser = torch.optim.SGD([parameter], lr=0.0, momentum=0.9)
    parameter.grad = torch.ones_like(parameter)
    optimiser.step()
    start = clip.model.token_embedding.weight[49406].half().expand(len(CLASSES), 1, -1)
    state = {"ctx": parameter.data, "token_prefix": start, "token_suffix": torch.zeros(len(CLASSES), 60, 16)}
    scheduler = {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 10.0)}
    stored = {"state_dict": state, "epoch": epoch, "optimizer": optimiser.state_dict(), "scheduler": scheduler}
    (folder / "prompt_learner").mkdir(parents=True, exist_ok=True)
    torch.save(stored | extra, file := folder / "prompt_learner" / (name or f"model.pth.tar-{epoch}"))
    return file


def shared_of(run, method):
    return read_tensors(run / method / "checkpoint.safetensors")[0]


def export(run, destination, *flags):
    main(["export", str(run), str(destination), "--format", "coop", *flags])
    return torch.load(coop_checkpoints.find(destination))  # as current torch does by default, which CoOp leaves alone


def test_a_checkpoint_is_the_global_prompt_of_an_adapter(train_cote, clip, tmp_path, monkeypatch):
    write_as_coop(tmp_path / "coop", clip)
    write_as_coop(tmp_path / "coop", clip, -CTX, epoch=10)
    prompts, run = [], Hook.run
    monkeypatch.setattr(Hook, "run", lambda hook, model, *rest: prompts.append(model) or run(hook, model, *rest))
    monkeypatch.setattr(Client, "fit", lambda *_: pytest.fail("trained"))
    results = train_cote("run", "--eval-only", "--model-dir", tmp_path / "coop", "--load-epoch", 7)
    assert all(torch.equal(model.global_prompt.context, CTX.half().float()) for model in prompts)
    assert not torch.equal(prompts[0].local_prompt.context, CTX.half().float())
    assert any("was not trained here" in note for note in results["notes"])
    main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "page.html")])


def test_federated_training_starts_from_a_checkpoint_known_by_its_content(train, clip, tmp_path, refusal):
    keys = ["OPTIM.LR", 0, "FED.ROUNDS", 1, *support.FEW_ITERATIONS]
    file = write_as_coop(tmp_path / "coop", clip)
    train("run", "MODEL.INIT_WEIGHTS", file, *keys, trainer="FedOTP")  # which has more than a ctx
    assert torch.equal(shared_of(tmp_path / "run", "FedOTP")["ctx"], CTX.half().float())
    train("run", "MODEL.INIT_WEIGHTS", tmp_path / "coop", *keys, trainer="FedOTP")
    write_as_coop(tmp_path / "coop", clip, -CTX)
    again = refusal(train, "run", "MODEL.INIT_WEIGHTS", file, *keys, trainer="FedOTP")
    assert "not the same loaded weights" in again


def test_with_no_epoch_it_is_the_best_or_else_the_last(clip, tmp_path):
    files = [write_as_coop(tmp_path, clip, epoch=epoch) for epoch in (9, 10)]
    assert coop_checkpoints.find(tmp_path) == files[1]
    best = write_as_coop(tmp_path, clip, name="model-best.pth.tar")
    assert coop_checkpoints.find(tmp_path) == best
    assert coop_checkpoints.find(tmp_path, prefer_best=False) == files[1]
    assert coop_checkpoints.find(tmp_path / "prompt_learner", 9) == files[0]


def test_resuming_takes_the_epoch_and_the_momentum(train, clip, tmp_path, refusal):
    write_as_coop(tmp_path / "coop", clip, epoch=2)
    keys = [*OFFICIAL, "--resume", tmp_path / "coop", "OPTIM.WEIGHT_DECAY", 0, "DATALOADER.TRAIN_X.BATCH_SIZE", 999]
    (last,) = train("run", *keys, "OPTIM.MOMENTUM", 0.9, trainer="CoOp")["rounds"]["CoOp"]
    assert last["lr"] == pytest.approx(0.01 * 0.75)  # the third of three epochs, after one of warm-up
    train("without", *keys, "OPTIM.MOMENTUM", 0.4, trainer="CoOp")
    difference = shared_of(tmp_path / "without", "CoOp")["ctx"] - shared_of(tmp_path / "run", "CoOp")["ctx"]
    torch.testing.assert_close(difference, torch.full_like(CTX, 0.0075 * 0.5))
    assert "name it as MODEL.INIT_WEIGHTS" in refusal(train, "federated", *keys, trainer="PromptFL")
    assert "not trained with OPTIM.NAME adam" in refusal(train, "adam", *keys, "OPTIM.NAME", "adam", trainer="CoOp")


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_checkpoints_are_refused_and_run_nothing(train, clip, tmp_path, refusal):
    def refused(file, *keys, trainer="CoOp"):
        return refusal(train, "run", "--eval-only", "--model-dir", file, *keys, trainer=trainer)

    assert "another backbone" in refused(write_as_coop(tmp_path, support.tiny_backbone(seed=1)))
    assert "set TRAINER.COOP.N_CTX 4" in refused(write_as_coop(tmp_path, clip, CTX[:4]))
    assert "set TRAINER.COOP.CSC True" in refused(write_as_coop(tmp_path, clip, CTX.expand(6, -1, -1)))
    assert "NaN" in refused(write_as_coop(tmp_path, clip, CTX * torch.nan))
    assert "mkdir, which could run code" in refused(write_as_coop(tmp_path, clip, val_result=Runs(tmp_path / "ran")))
    assert "has no state_dict" in refused(write_as_coop(tmp_path, clip, state_dict=None))
    assert "holds other, which CoOp has not" in refused(write_as_coop(tmp_path, clip, state_dict={"other": CTX}))
    good = write_as_coop(tmp_path, clip)
    assert "lacks CoCoOp's meta_net" in refused(good, "TRAINER.COCOOP.N_CTX", 16, trainer="CoCoOp")
    assert "one of [7]" in refused(tmp_path, "--load-epoch", 50)
    assert "learns nothing" in refused(good, trainer="ZeroshotCLIP")
    assert "add --eval-only" in refusal(train, "run", "--model-dir", tmp_path)
    assert "does not exist" in refused(tmp_path / "nowhere")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(torch.nn.ReLU()).save(good)
    assert "no checkpoint of CoOp's" in refused(good)
    assert not {"ran", "run"} & {path.name for path in tmp_path.iterdir()}


@given(share=st.floats(0, 0.999))
def test_a_file_cut_anywhere_is_refused(clip, tmp_path_factory, share):
    file = write_as_coop(tmp_path_factory.mktemp("cut"), clip)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(UserError, match="cut short"):
        coop_checkpoints.read(file, clip)


def test_an_export_comes_back_whole_and_only_to_its_backbone(train_cote, tmp_path, refusal, capsys):
    trained = train_cote("run", *OFFICIAL)
    capsys.readouterr()
    stored = export(tmp_path / "run", tmp_path / "global")
    assert "--load-epoch 3 TRAINER.COOP.N_CTX 16" in capsys.readouterr().out
    assert (stored["epoch"], list(stored["state_dict"])) == (3, ["ctx"])
    again = train_cote("again", *OFFICIAL, "--eval-only", "--model-dir", tmp_path / "global", "--load-epoch", 3)
    assert again["clients"] == trained["clients"]

    own = export(tmp_path / "run", tmp_path / "own", "--client", "2")["state_dict"]
    torch.testing.assert_close(own, read_tensors(tmp_path / "run/PromptFL/clients/2/personalised.safetensors")[0])
    assert "holds a checkpoint already" in refusal(export, tmp_path / "run", tmp_path / "own")
    assert "from 0 to 2" in refusal(export, tmp_path / "run", tmp_path / "none", "--client", "3")
    other = ["--backbone", support.write_backbone(tmp_path / "other", seed=1)]
    assert "another backbone" in refusal(train_cote, "third", "MODEL.INIT_WEIGHTS", tmp_path / "global", *other)


def test_only_what_coop_would_score_alike_is_exported(train, tmp_path, refusal):
    train("run", "TRAINER.ROWS", "FedOTP,CoOp", "FED.MODE", "local", *support.FEW_ITERATIONS)
    place = tmp_path / "run", tmp_path / "export"
    assert "name one with --method" in refusal(export, *place)
    assert "CoOp cannot score it" in refusal(export, *place, "--method", "FedOTP (local)", "--client", "0")
    assert "name one with --client" in refusal(export, *place, "--method", "CoOp (local)")
    assert list(export(*place, "--method", "CoOp (local)", "--client", "0")["state_dict"]) == ["ctx"]
    assert "no finished run" in refusal(export, tmp_path, tmp_path / "export")
