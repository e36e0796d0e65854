"""Zero-shot counts on samples of real datasets, against those that open_clip's own encoders give."""

import pytest

import support
from support import SHARED, needs_shared


@needs_shared
@pytest.mark.parametrize(
    ("dataset", "correct", "total"),
    [
        pytest.param(SHARED / "data/cifar100-sample", 3097, 5000, marks=pytest.mark.slow),
        pytest.param("caltech101", 807, 999, marks=pytest.mark.slow),
        pytest.param("oxford_flowers", 962, 1020, marks=pytest.mark.slow),
        ("eurosat", 199, 300),
    ],
    ids=["cifar100", "caltech101", "oxford_flowers", "eurosat"],
)
def test_zero_shot_counts_with_mini_clip(tmp_path, dataset, correct, total):
    keys = ["--root", SHARED / "data", "PROTOCOL", "official", "DATASET.TEMPLATE", "a photo of a {}."]
    results = support.train(dataset, SHARED / "models/mini-clip", tmp_path / "run", *keys, trainer="ZeroshotCLIP")
    score = results["clients"]["ZeroshotCLIP"]["0"]["accuracy"]
    assert (score["correct"], score["total"]) == (pytest.approx(correct, abs=2), total)
