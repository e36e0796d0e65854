"""Finds the classes that the contract tests run on, and holds the fixtures that those tests share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from fed import ADAPTER_REGISTRY, DATASET_REGISTRY, SERVER_REGISTRY, TRAINER_REGISTRY, Backbone, Trainer
from fed.federation.checks import overrides
from fed.testing import tiny
from fed.utils.files import build_folder, cache_root
from fed.utils.hashing import digest

Train = Callable[..., dict[str, Any]]


def enrolled(ours: bool) -> dict[str, list[str]]:
    """The names of the built-in classes if `ours`, or else of the user's, by the test argument that takes them."""
    registries = {
        "trainer_name": TRAINER_REGISTRY,
        "adapter": ADAPTER_REGISTRY,
        "dataset": DATASET_REGISTRY,
        "rule": SERVER_REGISTRY,
    }
    return {
        argument: [name for name in of.registered_names() if of.get(name).__module__.startswith("fed.") == ours]
        for argument, of in registries.items()
    }


class Contract:
    """Runs a test once for each class, if it takes `trainer_name`, `adapter`, `dataset` or `rule`.

    In place of `trainer_name`, `learner` takes the trainers that have parameters. `stepper` takes those of them that
    learn by gradient steps, and `summer` those that learn from sums.
    """

    ours = False  # whether to test the built-in classes instead of the user's

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        names = enrolled(self.ours)
        if {"learner", "stepper", "summer"} & set(metafunc.fixturenames):
            clip = tiny.tiny_backbone()
            trainers = {name: tiny.make_trainer(clip, name) for name in names["trainer_name"]}
            names["learner"] = [name for name, trainer in trainers.items() if list(trainer.parameters())]
            names["summer"] = [name for name in names["learner"] if overrides(trainers[name], Trainer, "summarise")]
            names["stepper"] = [name for name in names["learner"] if name not in names["summer"]]
        for argument in names.keys() & set(metafunc.fixturenames):
            metafunc.parametrize(argument, names[argument])

    @pytest.fixture(autouse=True)
    def own_cache(
        self, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        """Each class under test starts with an empty feature cache, which its tests then share."""
        if "DATA" not in os.environ:  # datasets lie in the user's cache by default, and must still be found
            monkeypatch.setenv("DATA", str(cache_root() / "data"))
        tested = request.node.name.partition("[")[2]
        monkeypatch.setenv("FEDPROMPT_CACHE", str(tmp_path_factory.getbasetemp() / "contract-caches" / digest(tested)))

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
    def few_images(self, tmp_path_factory: pytest.TempPathFactory) -> Path:
        return build_folder(tmp_path_factory.getbasetemp() / "contract-few", lambda at: tiny.write_images(at, each=10))

    @pytest.fixture
    def train(self, few_images: Path, backbone: Path, tmp_path: Path) -> Train:
        """Runs `fedprompt train` into the folder of this name, and gives the results."""
        return lambda name, *extra, **options: tiny.train(few_images, backbone, tmp_path / name, *extra, **options)
