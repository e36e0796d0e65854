"""Real checkouts of CoOp and MaPLe, with a small random CLIP that they and we both load."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from support import ROOT, write_images

COOP, DASSL, MAPLE = (os.environ.get(f"{name}_CHECKOUT") for name in ("COOP", "DASSL", "MAPLE"))
needs_coop = pytest.mark.skipif(
    not (COOP and DASSL),
    reason="set COOP_CHECKOUT and DASSL_CHECKOUT to clones of KaiyangZhou/CoOp and Dassl.pytorch; see CONTRIBUTING.md",
)
needs_maple = pytest.mark.skipif(
    not (MAPLE and DASSL),
    reason="set MAPLE_CHECKOUT to a clone of muzairkhattak/multimodal-prompt-learning; see CONTRIBUTING.md",
)

# A user's own additions: a dataset, and weights under a name of theirs.
MINE = """
import os
from pathlib import Path

from clip import clip
from dassl.data.datasets import DATASET_REGISTRY, DatasetBase, Datum

clip._MODELS[os.environ["SMALL_CLIP"]] = os.environ["SMALL_CLIP"] + ".pt"
clip._download = lambda url: url


@DATASET_REGISTRY.register()
class Things(DatasetBase):
    def __init__(self, cfg):
        root = Path(cfg.DATASET.ROOT, *cfg.DATASET.SOURCE_DOMAINS or ["things"])
        names = sorted(folder.name for folder in (root / "train").iterdir())
        train, test = (
            [
                Datum(str(file), names.index(file.parent.name), classname=file.parent.name)
                for file in sorted(root.glob(f"{split}/*/*"))
            ]
            for split in ("train", "test")
        )
        super().__init__(train_x=train, test=test)
"""
# For stock trainers that run by themselves: current torch has dropped an argument that Dassl's warm-up passes.
MEND_WARM_UP = """
from torch.optim.lr_scheduler import _LRScheduler, LRScheduler
_LRScheduler.__init__ = lambda self, optimizer, last_epoch, verbose: LRScheduler.__init__(self, optimizer, last_epoch)
"""
PLUG_IN = "import fed.dassl"


def write_small_clip(folder, text_width=64, image_width=64):
    """OpenAI's layout: heads of 64, QuickGELU, and values that half precision holds."""
    config = {
        "embed_dim": 64,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "patch_size": 16, "width": image_width, "layers": 2},
        "text_cfg": {"width": text_width, "heads": text_width // 64, "layers": 2},
    }
    torch.manual_seed(0)
    weights = {name: tensor.half().float() for name, tensor in open_clip.CLIP(**config).state_dict().items()}
    folder.mkdir()
    save_file(weights, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.save(weights, f"{folder}.pt")
    return folder


def write_things(folder):
    """Square, since with no random crop CoOp squeezes a training image where we crop it."""
    for seed, (split, each) in enumerate({"train": 6, "test": 20}.items()):
        for file in write_images(folder / split, each=each, seed=seed).glob("*/*"):
            Image.open(file).resize((32, 32)).save(file)
    return folder


class Checkout:
    def __init__(self, source, home, **widths):
        self.folder = shutil.copytree(source, home / "checkout", ignore=shutil.ignore_patterns(".git", "docs"))
        self.data, self.backbone = home / "data", write_small_clip(home / "small", **widths)
        self._source = (self.folder / "train.py").read_text()
        (self.folder / "mine.py").write_text(MINE)
        write_things(self.data / "things")
        paths = [str(Path(DASSL).resolve()), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = {"PYTHONPATH": os.pathsep.join(paths), "SMALL_CLIP": str(self.backbone)}

    def start(self, *arguments):
        command, environment = [sys.executable, *map(str, arguments)], os.environ | self._environment
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=environment, **pipes)

    def python(self, *arguments, status=0):
        """Its standard output, or the last line of its errors where it is meant to fail."""
        process = self.start(*arguments)
        printed, errors = process.communicate()
        assert process.returncode == status, errors
        return errors.splitlines()[-1] if status else printed

    def command(self, output, trainer, *extra, first="", last=PLUG_IN, config="CoOp/vit_b16"):
        """The checkout's train.py, with code put before and after its imports."""
        source = self._source.replace("def print_args", f"import mine\n{last}\ndef print_args", 1)
        (self.folder / "train.py").write_text(f"{first}\n{source}")
        flags = ["--root", self.data, "--seed", 1, "--backbone", self.backbone, "--output-dir", output]
        flags += ["--trainer", trainer, *(["--config-file", f"configs/trainers/{config}.yaml"] if config else [])]
        words = list(map(str, extra))
        first_key = next((at for at, word in enumerate(words) if re.fullmatch(r"PROTOCOL|[A-Z]+\.[A-Z_.]+", word)), 99)
        small = ["DATASET.NAME", "Things", "INPUT.SIZE", "(32, 32)", "DATALOADER.NUM_WORKERS", 0]
        return ["train.py", *flags, *words[:first_key], *small, *words[first_key:]]

    def train(self, *arguments, status=0, **options):
        return self.python(*self.command(*arguments, **options), status=status)


def correct_in(printed):
    """By Dassl's evaluator."""
    return int(re.findall(r"\* correct: (\d+)", printed)[-1])


def correct_by_us(run, row):
    return sum(client["accuracy"]["correct"] for client in results_of(run)["clients"][row].values())


def results_of(run):
    return json.loads((run / "results.json").read_text())
