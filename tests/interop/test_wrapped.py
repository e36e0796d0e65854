"""A user's own Dassl trainer, federated."""

import shlex

import pytest
import torch

from checkouts import MAPLE, MEND_WARM_UP, Checkout, correct_by_us, correct_in, needs_coop, needs_maple, results_of
from fed.cli.main import main
from fed.runs.coop_checkpoints import load_safely
from fed.utils.tensor_files import read_tensors
from support import assert_same_run, stored_tensors

FP32 = ["TRAINER.COOP.PREC", "fp32", "TRAINER.COCOOP.PREC", "fp32", "OPTIM.LR", 0.01]
SMALL = [*FP32, "FED.ROUNDS", 3, "FED.NUM_CLIENTS", 3, "DATALOADER.TRAIN_X.BATCH_SIZE", 4]

# A trainer with what stock CoOp lacks: buffers that training changes, and an optimiser that counts in plain numbers.
OWN_TRAINERS = """
import os
import fed.dassl
from dassl.engine import TRAINER_REGISTRY
from trainers.coop import CoOp

@TRAINER_REGISTRY.register()
class Counting(CoOp):
    def build_model(self):
        super().build_model()
        self.model.prompt_learner.register_buffer("seen", torch.tensor(0))
        self.built_on = len(self.dm.dataset.train_x)

    def forward_backward(self, batch):
        if self.epoch == 2 and os.path.exists("die"):
            os._exit(9)
        self.model.prompt_learner.seen += len(batch["img"])
        print("built on", self.built_on, "at", self.get_current_lr(), "weights", self.model.logit_scale.data_ptr())
        return super().forward_backward(batch)

    def model_inference(self, images):
        return super().model_inference(images).roll(1, 1)

@TRAINER_REGISTRY.register()
class Teacher(CoOp):
    def forward_backward(self, batch):
        self.model.logit_scale.data.mul_(0.99)
        return super().forward_backward(batch)
"""


def server_state(run, trainer):
    return read_tensors(run / f"Dassl {trainer}/checkpoint.safetensors")[0]


def assert_one_client_equals_stock(checkout, tmp_path, trainer, model, keys, config):
    """With random crops and shuffled batches, over a warm-up and a cosine."""
    keys = [*keys, "DATALOADER.TRAIN_X.BATCH_SIZE", 8, "OPTIM.MAX_EPOCH", 3]
    printed = checkout.train(tmp_path / "stock", trainer, *keys, first=MEND_WARM_UP, last="", config=config)
    wrapping = ["FED.TRAINER", trainer, "FED.NUM_CLIENTS", 1, "FED.ROUNDS", 3]
    checkout.train(tmp_path / "run", "Federated", *keys, *wrapping, config=config)
    theirs, ours = (
        load_safely(tmp_path / f"stock/{model}/model.pth.tar-3")["state_dict"],
        server_state(tmp_path / "run", trainer),
    )
    assert ours
    for name, tensor in ours.items():
        assert torch.equal(tensor, theirs[name.removeprefix(f"wrapped.{model}.")].float())
    assert correct_by_us(tmp_path / "run", f"Dassl {trainer}") == correct_in(printed)
    return ours


@needs_coop
@pytest.mark.parametrize(("trainer", "keys"), [("CoOp", []), ("CoCoOp", FP32)], ids=["CoOp in fp16", "CoCoOp"])
def test_one_client_equals_the_stock_trainer(coop, tmp_path, trainer, keys):
    assert_one_client_equals_stock(coop, tmp_path, trainer, "prompt_learner", keys, "CoOp/vit_b16")


@needs_maple
def test_maples_fork_uploads_only_its_prompts(tmp_path):
    maple = Checkout(MAPLE, tmp_path, text_width=512, image_width=768)  # which the fork takes for granted
    # Half precision at that width takes many minutes on some CPUs, and the fork halves one layer whatever PREC says.
    with (maple.folder / "mine.py").open("a") as mine:
        mine.write("import torch; torch.nn.Linear.half = lambda layer: layer")
    keys, config = ["TRAINER.MAPLE.PROMPT_DEPTH", 2, "TRAINER.MAPLE.PREC", "fp32"], "MaPLe/vit_b16_c2_ep5_batch4_2ctx"
    shared = assert_one_client_equals_stock(maple, tmp_path, "MaPLe", "MultiModalPromptLearner", keys, config)
    assert sum(tensor.numel() for tensor in shared.values()) == 2 * (2 * 512 + 513 * 768)
    keys += ["FED.TRAINER", "MaPLe", "FED.NUM_CLIENTS", 3, "FED.ROUNDS", 2, "FED.PARTITION", "pathological"]
    maple.train(tmp_path / "three", "Federated", *keys, config=config)
    assert results_of(tmp_path / "three")["bytes_uploaded"] == {"Dassl MaPLe": 2 * 3 * 4 * 2 * (2 * 512 + 513 * 768)}


@needs_coop
def test_federated_stock_coop_equals_promptfl_and_adapters_follow_it(coop, tmp_path):
    """Steps on all of a client's images, which it lacks some classes of, so that their order does not matter."""
    keys = ["--transforms", "normalize", "--seed", 1, *SMALL, "DATALOADER.TRAIN_X.BATCH_SIZE", 100, "PROTOCOL", "BRFL"]
    keys += ["FED.ALPHA", 0.1, "FED.PROX_MU", 5.0, "FED.LOCAL_EPOCHS", 2, "FED.FINETUNE_EPOCHS", 2]
    keys += ["TTA.METHODS", "COTE", "TTA.VIEWS", 2, "FED.VALIDATE_EVERY", 1]
    words = ["TRAINER.COOP.CTX_INIT", "a photo of a", "TRAINER.PROMPTFL.CTX_INIT", "a photo of a"]
    coop.train(tmp_path / "theirs", "Federated", *keys, *words, "FED.TRAINER", "CoOp")
    coop.train(tmp_path / "ours", "PromptFL", *keys, *words)
    ours = read_tensors(tmp_path / "ours/PromptFL/checkpoint.safetensors")[0]["ctx"]
    (theirs,) = server_state(tmp_path / "theirs", "CoOp").values()
    torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-5)
    tables = [list(results_of(tmp_path / run)["methods"].values()) for run in ("theirs", "ours")]
    assert len(tables[0]) == 3
    assert tables[0] == tables[1]


@needs_coop
def test_each_client_has_its_own_instance_and_a_killed_run_resumes(coop, tmp_path):
    keys = [*SMALL, "FED.TRAINER", "Counting", "FED.CHECKPOINT_SECONDS", 0.0, "OPTIM.NAME", "radam"]
    coop.train(tmp_path / "unbroken", "Federated", *keys, last=OWN_TRAINERS)
    assert list(server_state(tmp_path / "unbroken", "Counting")) == ["wrapped.prompt_learner.ctx"]
    seen = [int(one) for key, one in stored_tensors(tmp_path / "unbroken").items() if key.endswith("seen")]
    assert seen == [3 * 12] * 3
    logs = [file.read_text().splitlines() for file in tmp_path.glob("unbroken/*/clients/*/log.txt")]
    steps = [[line.split() for line in log if line.startswith("built on")] for log in logs]
    assert [[float(step[4]) for step in of_client[::3]] for of_client in steps] == [
        pytest.approx([1e-5, 0.01, 0.0075])
    ] * 3
    assert len({(step[2], step[6]) for of_client in steps for step in of_client}) == 1  # 12 images each, and one CLIP

    (coop.folder / "die").touch()
    dying = coop.start(*coop.command(tmp_path / "runs/seed1", "Federated", *keys, last=OWN_TRAINERS))
    dying.communicate()
    (coop.folder / "die").unlink()
    assert dying.returncode == 9
    assert "Found 2 of 3 rounds" in coop.train(tmp_path / "runs/seed1", "Federated", *keys, last=OWN_TRAINERS)
    assert_same_run(tmp_path / "unbroken", tmp_path / "runs/seed1")
    assert any("resumed after round 2" in note for note in results_of(tmp_path / "runs/seed1")["notes"])
    accuracy = results_of(tmp_path / "unbroken")["methods"]["Dassl Counting"]["accuracy"]
    assert f"* accuracy: {accuracy:.2f}% +-" in coop.python("parse_test_res.py", tmp_path / "runs")

    other = coop.train(tmp_path / "unbroken", "Federated", *keys, "TRAINER.COOP.N_CTX", 4, last=OWN_TRAINERS, status=2)
    assert "TRAINER.COOP.N_CTX is not set there and 4 here" in other


@needs_coop
def test_base_to_new_and_its_export(coop, tmp_path, capsys):
    keys = [*SMALL, "FED.TRAINER", "CoCoOp", "PROTOCOL", "base2new", "FED.CLASSES_PER_CLIENT", 2]
    coop.train(tmp_path / "run", "Federated", *keys, "TRAINER.ROWS", "Federated,ZeroshotCLIP")
    results = results_of(tmp_path / "run")
    assert (results["headline"], list(results["methods"])) == ("Dassl CoCoOp", ["Dassl CoCoOp", "ZeroshotCLIP"])

    loading = ["--eval-only", "--model-dir", tmp_path / "run", *keys, "TRAINER.COCOOP.CTX_INIT", "a " * 15 + "a"]
    assert "holds another model" in coop.train(tmp_path / "other", "Federated", *loading, status=2)

    main(["export", str(tmp_path / "run"), str(tmp_path / "export"), "--format", "coop"])
    assert shlex.split(capsys.readouterr().out.splitlines()[-1])[:2] == ["--trainer", "CoCoOp"]
    flags = ["--trainer", "CoCoOp", "--dataset", coop.data / "things", "--backbone", coop.backbone, "--eval-only"]
    flags += ["--model-dir", tmp_path / "export", "--output-dir", tmp_path / "ours", "TRAINER.COCOOP.N_CTX", 16]
    main(["train", *map(str, flags), "PROTOCOL", "coop_base2new"])
    assert (
        results_of(tmp_path / "ours")["held_out"]["CoCoOp"]["things"] == results["held_out"]["Dassl CoCoOp"]["Things"]
    )


@needs_coop
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["FED.TRAINER", "Counting", "TTA.METHODS", "TPT"], "TPT needs a single prompt"),
        (["FED.TRAINER", "Teacher"], "changes weights that no registered optimiser steps"),
        (
            ["FED.TRAINER", "CoOp", "TRAINER.COOP.CSC", True, "PROTOCOL", "base2new", "FED.CLASSES_PER_CLIENT", 2],
            "shape",
        ),
        (["FED.TRAINER", "CoOp", "OPTIM.LR", 1e38], "became NaN"),
        (["FED.TRAINER", "PromptFL"], "does not extend Dassl's TrainerX"),
        (["FED.TRAINER", "CoOp", "TEST.FINAL_MODEL", "best_val"], "does not honour TEST.FINAL_MODEL"),
    ],
)
def test_what_cannot_be_federated_is_refused(coop, tmp_path, keys, words):
    assert words in coop.train(tmp_path / "run", "Federated", *SMALL, *keys, last=OWN_TRAINERS, status=2)
