import gc
import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before huggingface_hub is imported: no test may reach a hub
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and torch's threads spin on a busy core

import open_clip
import pytest
from hypothesis import settings

import support
from fed.testing import tiny

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")

# Parsing the vocabulary anew, and the collector's walks over torch's modules, would be much of each small run.
open_clip.factory.SimpleTokenizer = tiny.tokenizer
gc.freeze()


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPROMPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("DATA", raising=False)
    monkeypatch.delenv("CFG", raising=False)


@pytest.fixture(scope="session")
def clip():
    return support.tiny_backbone()


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return support.write_backbone(tmp_path_factory.mktemp("backbone") / "tiny")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return support.write_images(tmp_path_factory.mktemp("images") / "things")


@pytest.fixture
def train(images, backbone, tmp_path):
    """Runs `fedprompt train` into the folder of this name, and gives the results."""
    return lambda name, *extra, **options: support.train(images, backbone, tmp_path / name, *extra, **options)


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
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))
