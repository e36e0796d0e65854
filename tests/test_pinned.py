"""No refactor may move a result. The tolerances allow only for another processor's rounding."""

import pytest

import pinned
from fed import ADAPTER_REGISTRY, TRAINER_REGISTRY


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return pinned.write_inputs(tmp_path_factory.mktemp("pinned"))


def leaves(tree, path=()):
    if not isinstance(tree, dict | list):
        return {path: tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {place: leaf for key, branch in branches for place, leaf in leaves(branch, (*path, key)).items()}


def near(path, value):
    if not isinstance(value, float):
        return value
    return pytest.approx(value, rel=1e-4, abs=0.2 if path[-1] == "calibration_error" else 1e-5)  # in per cent


@pytest.mark.parametrize("name", pinned.RUNS)
def test_losses_and_scores_are_as_stored(name, inputs, tmp_path):
    expected = {path: near(path, value) for path, value in leaves(pinned.stored(name)).items()}
    assert leaves(pinned.run(name, inputs, tmp_path / "runs")) == expected


def test_every_trainer_and_adapter_is_pinned():
    rows = {row for name in pinned.RUNS for row in pinned.stored(name)["methods"]}
    assert rows >= {*TRAINER_REGISTRY.registered_names(), *ADAPTER_REGISTRY.registered_names()}
