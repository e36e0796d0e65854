"""PL (Lee 2013, "Pseudo-Label"), applied at test time."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream, Tuner
from fed.trainers.adapters.tuning import batch_size, rate

__all__ = ["PL"]


@ADAPTER_REGISTRY.register()
class PL(Adapter):
    """Batch by batch, trains the local prompt on its own predictions.

    It predicts a batch before it steps on it, so a stream of one batch is unchanged. It uses the optimiser of training.
    The COTE paper gives no settings for it.
    """

    needs = ("prompt",)
    steps_in_cohorts = True
    switched_off = {"LR": 0.0}
    defaults = {
        "LR": Option(-1.0, at_least=0, help="the learning rate; -1 is the training rate"),
        "BATCH_SIZE": Option(-1, at_least=1, help="images in a step; -1 is the training batch size"),
        "THRESHOLD": Option(
            0.0, at_least=0, at_most=1, help="the top probability above which an image is learned from"
        ),
    }

    def why_idle(self, model: Deployed, images: int) -> str:
        if images > (size := batch_size(self.options.BATCH_SIZE, model)):
            return ""
        return f"it predicts each batch of {size} before it learns from it; give more, or lower TTA.PL.BATCH_SIZE"

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        tuner = Tuner(model, model.local_prompt, partial(model.optimiser, lr=rate(self.options.LR, model)))
        size = batch_size(self.options.BATCH_SIZE, model)
        batches = zip(stream.features.split(size), model.offset(stream).split(size), strict=True)
        predictions = [tuner.step(batch, self._loss, offset) for batch, offset in batches]  # from before each step
        return torch.cat(predictions).softmax(1), {}

    def _loss(self, logits: Tensor) -> Tensor | None:
        """Cross-entropy to the batch's own top classes, or None if no image is confident enough."""
        confidence, labels = logits.softmax(1).max(1)
        if not self.options.THRESHOLD:  # every image is kept, so skip the mask, which would wait for a GPU
            return F.cross_entropy(logits, labels)
        kept = confidence > self.options.THRESHOLD
        return F.cross_entropy(logits[kept], labels[kept]) if kept.any() else None
