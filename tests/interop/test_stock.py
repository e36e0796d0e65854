"""Our CoOp and CoCoOp beside the stock ones, and checkpoints from either side on the other."""

import json
import shlex
from pathlib import Path

import pytest
import torch

from checkouts import COOP, MEND_WARM_UP, correct_by_us, correct_in, needs_coop, results_of
from fed import Classes
from fed.cli.main import main
from fed.clip.backbone import load_backbone
from fed.clip.batch import Batch
from fed.federation.trainer_pool import TrainerPool
from fed.runs import coop_checkpoints
from fed.settings.config import resolve
from fed.settings.dassl_keys import DASSL_OPTIONS
from fed.settings.values import flatten
from fed.settings.yaml_files import read_yaml
from fed.utils.tensor_files import read_tensors
from support import CLASSES, make_trainer

pytestmark = needs_coop

# Five steps, each on all 36 images, so that their order does not matter.
STEPS = ["--transforms", "normalize", "--seed", 1, "OPTIM.MAX_EPOCH", 5, "OPTIM.LR", 0.01]
STEPS += ["DATALOADER.TRAIN_X.BATCH_SIZE", 36, "TRAINER.COOP.PREC", "fp32", "TRAINER.COCOOP.PREC", "fp32"]
RECORD_THE_START = """
def build_trainer(cfg, build=build_trainer):
    trainer = build(cfg)
    trainer.save_model(-1, cfg.OUTPUT_DIR + "/start")
    batch = next(iter(trainer.test_loader))
    trainer.set_model_mode("eval")
    logits = trainer.model(batch["img"])
    names, parameters = zip(*trainer.model.prompt_learner.named_parameters())
    gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, batch["label"]), parameters)
    found = batch["img"], batch["label"], logits.detach(), dict(zip(names, gradients))
    torch.save(found, cfg.OUTPUT_DIR + "/start/step.pt")
    return trainer
"""
RECORD_THE_LOGITS = """
def build_trainer(cfg, build=build_trainer):
    trainer = build(cfg)
    found = []

    def record(model, images, logits):
        found.append(logits)
        torch.save(torch.cat(found), cfg.OUTPUT_DIR + "/logits.pt")

    trainer.model.register_forward_hook(record)
    return trainer
"""


@pytest.fixture(scope="module", params=["CoOp", "CoCoOp"])
def stock(request, coop, tmp_path_factory):
    output = tmp_path_factory.mktemp("stock") / request.param
    keys = [*STEPS, "TRAIN.CHECKPOINT_FREQ", 1]
    coop.train(output, request.param, *keys, first=MEND_WARM_UP, last=RECORD_THE_START)
    return output


def ours(coop, output, trainer, *extra):
    flags = ["--trainer", trainer, "--dataset", coop.data / "things", "--backbone", coop.backbone]
    flags += ["--config-file", coop.folder / "configs/trainers/CoOp/vit_b16.yaml", "--output-dir", output]
    main(["train", *map(str, [*flags, *STEPS, "TRAINER.COCOOP.N_CTX", 16, *extra])])
    return read_tensors(output / trainer / "checkpoint.safetensors")[0]


def stored(coop, folder, epoch):
    return coop_checkpoints.read(coop_checkpoints.find(folder, epoch), load_backbone(str(coop.backbone))).tensors


def test_the_same_logits_and_gradients(coop, stock):
    clip, classes = load_backbone(str(coop.backbone)), Classes(tuple(name.replace("_", " ") for name in CLASSES))
    pixels, labels, logits, gradients = torch.load(stock / "start/step.pt")
    batch = Batch.of(features=clip.model.encode_image(pixels, normalize=True))
    model = TrainerPool(make_trainer(clip, stock.name), "centralised")
    torch.testing.assert_close(
        model.logits(stored(coop, stock / "start", 0), classes, batch), logits, rtol=0, atol=1e-4
    )
    model.backward(classes, batch, labels)
    torch.testing.assert_close({key: one.grad for key, one in model.parameters.items()}, gradients, rtol=0, atol=1e-5)
    assert gradients["ctx"].abs().max() > 1e-3


def test_the_same_context_after_five_steps(coop, stock, tmp_path):
    learned = ours(coop, tmp_path / "run", stock.name, "MODEL.INIT_WEIGHTS", stock / "start")
    torch.testing.assert_close(learned, stored(coop, stock, 5), rtol=0, atol=1e-5)
    assert (learned["ctx"] - stored(coop, stock / "start", 0)["ctx"]).abs().max() > 5e-4


def test_a_stock_training_that_we_resume_ends_as_it_would_have(coop, stock, tmp_path):
    learned = ours(coop, tmp_path / "run", stock.name, "--resume", stock / "prompt_learner/model.pth.tar-2")
    torch.testing.assert_close(learned, stored(coop, stock, 5), rtol=0, atol=1e-5)


def test_a_stock_checkpoint_scores_the_same_here(coop, stock, tmp_path):
    ours(coop, tmp_path / "seed1", stock.name, "--eval-only", "--model-dir", stock, "--load-epoch", 5)
    assert correct_by_us(tmp_path / "seed1", stock.name) == correct_in((stock / "log.txt").read_text())
    accuracy = results_of(tmp_path / "seed1")["methods"][stock.name]["accuracy"]
    (tmp_path / "cache").rename(tmp_path / ".cache")
    assert f"* accuracy: {accuracy:.2f}% +-" in coop.python("parse_test_res.py", tmp_path, "--test-log")


@pytest.mark.parametrize(
    ("trainer", "keys"), [("CoOp", ["TRAINER.COOP.CLASS_TOKEN_POSITION", "middle"]), ("CoCoOp", [])]
)
def test_an_export_scores_the_same_in_stock_coop(coop, tmp_path, capsys, monkeypatch, trainer, keys):
    logits, score = [], TrainerPool.logits
    monkeypatch.setattr(TrainerPool, "logits", lambda *arguments: logits.append(score(*arguments)) or logits[-1])
    ours(coop, tmp_path / "run", trainer, f"TRAINER.{trainer.upper()}.N_CTX", 5, *keys)
    main(["export", str(tmp_path / "run"), str(tmp_path / "for CoOp"), "--format", "coop"])
    advice = shlex.split(capsys.readouterr().out.splitlines()[-1])
    keys = ["OPTIM.WARMUP_EPOCH", 0, f"TRAINER.{trainer.upper()}.PREC", "fp32"]
    printed = coop.train(tmp_path / "stock", trainer, *advice, *keys, last=RECORD_THE_LOGITS)
    assert correct_in(printed) == correct_by_us(tmp_path / "run", trainer)
    # Sorted, since the two take the images in another order.
    theirs = torch.load(tmp_path / "stock/logits.pt")
    torch.testing.assert_close(logits[-1].sort(0).values, theirs.sort(0).values, rtol=0, atol=1e-4)


def test_every_yaml_of_coops_keeps_its_values():
    configs = Path(COOP, "configs")
    files = [*configs.glob("datasets/*.yaml"), *configs.glob("trainers/*/*.yaml")]
    assert len(files) == 35
    for file in files:
        given = read_yaml(file)
        trainer = "CoOp" if file.parent.name == "datasets" else file.parent.name
        values = flatten(resolve({"TRAINER.NAME": trainer, "DATASET.NAME": "EuroSAT"} | given))
        for key in given.keys() - DASSL_OPTIONS.keys():
            assert values[key] == type(values[key])(given[key])


def test_we_know_every_key_of_dassls_and_its_default(coop):
    dump = "import json; from dassl.config import get_cfg_default; print(json.dumps(get_cfg_default()))"
    theirs = flatten(json.loads(coop.python("-c", dump)))
    of_its_trainers = {key for key in theirs if key.startswith("TRAINER.")}
    defaults = {key: value for key, value in theirs.items() if key not in of_its_trainers}
    resolve(defaults | {"TRAINER.NAME": "CoOp", "DATASET.NAME": "EuroSAT"})
    for key in defaults.keys() & DASSL_OPTIONS.keys():
        assert json.loads(json.dumps(DASSL_OPTIONS[key].default)) == defaults[key]
