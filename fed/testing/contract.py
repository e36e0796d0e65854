"""Who is enrolled in the contract tests, and what those tests are given."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from fed import ADAPTER_REGISTRY, DATASET_REGISTRY, TRAINER_REGISTRY, Backbone
from fed.testing import tiny
from fed.utils.files import build_folder, cache_root

Train = Callable[..., dict[str, Any]]


def enrolled(ours: bool) -> dict[str, list[str]]:
    """By the name of the tests' argument: our own classes, or else the user's."""
    registries = {"trainer_name": TRAINER_REGISTRY, "adapter": ADAPTER_REGISTRY, "dataset": DATASET_REGISTRY}
    return {
        argument: [name for name in of.registered_names() if of.get(name).__module__.startswith("fed.") == ours]
        for argument, of in registries.items()
    }


class Contract:
    ours = False

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        names = enrolled(self.ours)
        if "learner" in metafunc.fixturenames:
            trainers = {name: tiny.make_trainer(tiny.tiny_backbone(), name) for name in names["trainer_name"]}
            names["learner"] = [name for name, trainer in trainers.items() if list(trainer.parameters())]
        for argument in names.keys() & set(metafunc.fixturenames):
            metafunc.parametrize(argument, names[argument])

    @pytest.fixture(autouse=True)
    def own_cache(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        if "DATA" not in os.environ:  # whose default lies in the cache
            monkeypatch.setenv("DATA", str(cache_root() / "data"))
        monkeypatch.setenv("FEDPROMPT_CACHE", str(tmp_path / "cache"))

    @pytest.fixture
    def clip(self) -> Backbone:
        return tiny.tiny_backbone()

    @pytest.fixture
    def backbone(self, tmp_path_factory: pytest.TempPathFactory) -> Path:
        folder = build_folder(
            tmp_path_factory.getbasetemp() / "contract-backbone", lambda at: tiny.write_backbone(at / "tiny")
        )
        return folder / "tiny"

    @pytest.fixture
    def images(self, tmp_path_factory: pytest.TempPathFactory) -> Path:
        return build_folder(tmp_path_factory.getbasetemp() / "contract-images", tiny.write_images)

    @pytest.fixture
    def train(self, images: Path, backbone: Path, tmp_path: Path) -> Train:
        """Runs `fedprompt train` into the folder of this name, and gives the results."""
        return lambda name, *extra, **options: tiny.train(images, backbone, tmp_path / name, *extra, **options)
