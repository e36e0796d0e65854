import gc
import io
import logging
import os
import shutil
import sys
from contextlib import redirect_stdout
from functools import cache

os.environ["HF_HUB_OFFLINE"] = "1"  # before huggingface_hub is imported: no test may reach a hub
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and torch's threads spin on a busy core

import open_clip
import pytest
from hypothesis import settings

import support
from fed.clip.weights import load_model
from fed.testing import tiny

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")

# Parsing the vocabulary anew, and the collector's walks over torch's modules, would be much of each small run.
open_clip.factory.SimpleTokenizer = tiny.tokenizer
gc.freeze()

load_model_once = cache(load_model)


def pytest_collection_modifyitems(items):
    """Flower's tests are the longest and mostly wait, so they start first and overlap with the rest."""
    items.sort(key=lambda item: item.path.name != "test_flower.py")


@pytest.fixture(autouse=True)
def shortcuts(backbone, monkeypatch):
    """Spares each run three fixed costs: fsync, TensorBoard, and loading the `backbone` fixture's model again.

    A test of one of these patches it back, or overrides this fixture.
    """
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setitem(sys.modules, "tensorboard", None)  # as if it were not installed
    monkeypatch.setattr(
        "fed.clip.backbone.load_model", lambda name: (load_model_once if name == str(backbone) else load_model)(name)
    )


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPROMPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.delenv("DATA", raising=False)
    monkeypatch.delenv("CFG", raising=False)


@pytest.fixture(autouse=True)
def logging_is_put_back():
    """A test that left our logger changed would break whichever test its process takes next."""
    logger = logging.getLogger("fed")
    before = logger.level, logger.propagate
    yield
    assert (logger.level, logger.propagate) == before
    assert not [handler for handler in logger.handlers if type(handler).__module__.startswith("logging")]


@pytest.fixture(scope="session")
def clip():
    return support.tiny_backbone()


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return support.write_backbone(tmp_path_factory.mktemp("backbone") / "tiny")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return support.write_images(tmp_path_factory.mktemp("images") / "things")


@pytest.fixture(scope="session")
def encoded_images(images, backbone, tmp_path_factory):
    """A feature cache with all of `images`, and the corrupted copies that BRFL scores under seed 1."""
    folder = tmp_path_factory.mktemp("encoded")
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()):
        patch.setenv("FEDPROMPT_CACHE", str(folder / "cache"))
        patch.setitem(sys.modules, "tensorboard", None)
        support.train(images, backbone, folder / "run", "FED.ROUNDS", 1, "FED.VALIDATE_EVERY", 1)
    return folder / "cache"


@pytest.fixture
def warm_cache(encoded_images, tmp_path):
    """Each test gets its own copy, so that its features do not depend on the tests before it."""
    shutil.copytree(encoded_images, tmp_path / "cache")


@pytest.fixture
def train_cold(images, backbone, tmp_path):
    """Runs `fedprompt train` into the folder of this name, and gives the results. The cache starts empty."""
    return lambda name, *extra, **options: support.train(images, backbone, tmp_path / name, *extra, **options)


@pytest.fixture
def train(train_cold, warm_cache):
    """Like `train_cold`, with the images encoded already. The trainer is PromptFL unless another is named."""
    return train_cold


@pytest.fixture
def train_cote(train):
    """A short run that has every stage: rounds, fine-tuning, and adapting with views."""
    return lambda name, *extra: train(name, "FED.FINETUNE_EPOCHS", 1, "TTA.VIEWS", 2, *extra, trainer="COTE")


@pytest.fixture
def refusal(capsys):
    """Calls something that must end with status 2 and one line on standard error, and gives that line."""

    def refused(function, *arguments, **options):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            function(*arguments, **options)
        (line,) = capsys.readouterr().err.splitlines()
        assert ending.value.code == 2
        return line

    return refused


@pytest.fixture
def registering(monkeypatch):
    """What a test registers is forgotten after it."""
    from fed import ADAPTER_REGISTRY, DATASET_REGISTRY, TRAINER_REGISTRY

    for registry in (ADAPTER_REGISTRY, DATASET_REGISTRY, TRAINER_REGISTRY):
        registry.registered_names()
        monkeypatch.setattr(registry, "classes", dict(registry.classes))
