import pytest

import support
from fed.evaluation import scoring


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy") / "sites"
    for seed, site in enumerate(["east", "north", "south"]):
        support.write_images(folder / site, support.CLASSES[seed : seed + 4], each=8, seed=seed)
    return folder


@pytest.fixture
def scored(monkeypatch):
    """The files and the probabilities of each test set, as the evaluator counts it."""
    seen, count = [], scoring.measure

    def watch(scores, examples, classes):
        seen.append(([example.picture.source for example in examples], scores))
        return count(scores, examples, classes)

    monkeypatch.setattr(scoring, "measure", watch)
    return seen


@pytest.fixture
def run(sites, backbone, tmp_path):
    def train(*keys, trainer):
        small = ["PROTOCOL", "official", "FED.ROUNDS", 2, "OPTIM.MAX_EPOCH", 2, "TRAINER.ROWS", trainer]
        small += support.FEW_ITERATIONS
        support.train(sites, backbone, tmp_path / "run", *small, *keys, trainer=trainer)
        return tmp_path / "run"

    return train
