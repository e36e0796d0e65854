"""Other tests run as if TensorBoard were not installed."""

import sys

import pytest
import tensorboard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ADAPTED = ["TTA.METHODS", "TENT"]


def test_tensorboard_gets_the_course_and_the_scores_if_it_is_installed(train, tmp_path, monkeypatch):
    without = train("without", "FED.VALIDATE_EVERY", 1, *ADAPTED)
    assert not (tmp_path / "without/tensorboard").exists()
    monkeypatch.setitem(sys.modules, "tensorboard", tensorboard)
    results = train("run", "FED.VALIDATE_EVERY", 1, *ADAPTED)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for figure in ("loss", "val_accuracy"):
        expected = {one["round"]: one[figure] for one in results["rounds"]["PromptFL"]}
        assert {one.step: one.value for one in events.Scalars(f"{figure}/PromptFL")} == pytest.approx(expected)
    assert events.Scalars("test ooc/TENT")[0].value == pytest.approx(results["methods"]["TENT"]["ooc"])
    assert without["methods"] == results["methods"]
