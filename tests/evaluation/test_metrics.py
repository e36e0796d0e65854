import pytest
import torch

from fed import Classes
from fed.data.streams import Example
from fed.evaluation.metrics import measure


def test_the_calibration_error_by_hand():
    """Two bins hold two images each: confidences 0.95 and 1 with one right, and 0.5 and 0.52 with both right."""
    probabilities = torch.tensor([[0.95, 0.05, 0], [1, 0, 0], [0.5, 0.25, 0.25], [0.52, 0.48, 0]])
    examples = [Example(None, label) for label in (0, 1, 0, 0)]
    score = measure(probabilities, examples, Classes(("cat", "dog", "fox")))
    assert score["calibration_error"] == pytest.approx(100 * (0.95 + 0.98) / 4)
