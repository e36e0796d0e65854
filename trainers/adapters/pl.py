"""PL (Lee 2013, "Pseudo-Label"), applied at test time."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from fed import ADAPTER_REGISTRY, Deployed, Option, Stream
from fed.clip.cohorts import Routine
from fed.testtime.adapter import Readings, SteppingAdapter
from fed.trainers.adapters.tuning import Tuner, rate

__all__ = ["PL"]


@ADAPTER_REGISTRY.register()
class PL(SteppingAdapter):
    """Batch by batch, trains the local prompt on its own predictions."""

    defaults = {
        "LR": Option(-1.0, at_least=0, help="the learning rate; -1 is the training rate"),
        "BATCH_SIZE": Option(-1, at_least=1, help="images in a step; -1 is the training batch size"),
        "THRESHOLD": Option(
            0.0, at_least=0, at_most=1, help="the top probability above which an image is learned from"
        ),
    }

    def predict_in_steps(self, model: Deployed, stream: Stream) -> Routine[tuple[Tensor, Readings]]:
        def as_in_training(contexts: list[Tensor]) -> Optimizer:
            return model.optimisation.optimiser({"context": contexts[0]}, rate(self.options.LR, model), {})

        tuner = Tuner(model, model.local_prompt, as_in_training)
        size = model.batch_size if self.options.BATCH_SIZE < 0 else self.options.BATCH_SIZE
        predictions = []
        for batch in stream.features.split(size):
            logits = yield from tuner.step(batch, self._loss)
            predictions.append(logits)  # from before the step
        return torch.cat(predictions).softmax(1), {}

    def _loss(self, logits: Tensor) -> Tensor | None:
        """Cross-entropy to the batch's own top classes, or None if no image is confident enough."""
        confidence, labels = logits.softmax(1).max(1)
        if not self.options.THRESHOLD:  # every image is kept, so skip the mask, which would wait for a GPU
            return F.cross_entropy(logits, labels)
        kept = confidence > self.options.THRESHOLD
        return F.cross_entropy(logits[kept], labels[kept]) if kept.any() else None
