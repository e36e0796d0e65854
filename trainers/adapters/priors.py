"""What a client learns from its own labelled images, for adapters that reason about class shares."""

import math

from torch import Tensor

from fed import Adapter, Deployed, Stream

# The range searched for 1/temperature. The upper end is reached if every training image is classified correctly.
_SCALES = 0.01, 100.0
_HALVINGS = 24


class CalibratedAdapter(Adapter):
    """An adapter that keeps the client's label histogram, and a temperature fitted to its training images."""

    needs = ("global",)

    def calibrate(self, model: Deployed, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = model.logits(model.training_images, "global")
        return {"counts": labels.bincount(minlength=logits.shape[1]).float(), "temperature": _fit(logits, labels)}


def calibrated(model: Deployed, stream: Stream, caution: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """The global and the local model's log-probabilities, each [N, C], at the client's temperature.

    Args:
        model: a client whose calibration is a `CalibratedAdapter`'s.
        stream: the N images.
        caution: a factor on the temperature, either a number or [N, 1].
    """
    shared, own = model.logits(stream, "global"), model.logits(stream, "local")
    temperature = caution * model.calibration["temperature"]
    return (shared / temperature).log_softmax(1), (own / temperature).log_softmax(1)


def class_shares(model: Deployed) -> Tensor:
    """The client's label distribution, [C] (π in the docs)."""
    return model.calibration["counts"] / model.calibration["counts"].sum()


def _fit(logits: Tensor, labels: Tensor) -> Tensor:
    """The temperature of least cross-entropy. The loss is convex in 1/T, so bisection finds where its slope is 0."""
    margins = logits - logits.take_along_dim(labels[:, None], dim=1)
    low, high = map(math.log, _SCALES)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        slope = ((math.exp(middle) * margins).softmax(1) * margins).sum()
        low, high = (low, middle) if slope > 0 else (middle, high)
    return logits.new_tensor(math.exp(-(low + high) / 2))
