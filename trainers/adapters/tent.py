"""TENT (Wang et al. 2021, "Tent: Fully Test-Time Adaptation by Entropy Minimization")."""

from functools import partial

import torch
from torch import Tensor

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream, Tuner
from fed.trainers.adapters.tuning import batch_size, entropy

__all__ = ["TENT"]


@ADAPTER_REGISTRY.register()
class TENT(Adapter):
    """Batch by batch, lowers the entropy of the local prompt's predictions.

    A ViT has no BatchNorm, so Adam tunes the context instead. It predicts a batch before it steps on it, so a stream of
    one batch is unchanged.
    """

    needs = ("prompt",)
    steps_in_cohorts = True
    switched_off = {"LR": 0.0}
    defaults = {
        "LR": Option(1e-3, at_least=0, help="Adam's learning rate, which is not comparable with SGD's"),
        "BATCH_SIZE": Option(-1, at_least=1, help="images in a step; -1 is the training batch size. TENT's own is 200"),
        "STEPS": Option(1, at_least=1, at_most=10_000, help="steps on each batch"),
        "EPISODIC": Option(
            False,
            help="start anew on every batch. With only one step, the predictions are then those of the unadapted "
            "prompt",
        ),
    }

    def why_idle(self, model: Deployed, images: int) -> str:
        size = batch_size(self.options.BATCH_SIZE, model)
        if self.options.STEPS > 1 or (images > size and not self.options.EPISODIC):
            return ""
        return f"it predicts each batch of {size} before its last step on it; set TTA.TENT.STEPS to 2 or more"

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        options, predictions = self.options, []
        # A ViT has no BatchNorm, whose scales and shifts TENT would tune, so the context is tuned instead.
        new_tuner = partial(Tuner, model, model.local_prompt, partial(torch.optim.Adam, lr=options.LR))
        tuner = new_tuner()
        size = batch_size(options.BATCH_SIZE, model)
        for batch, offset in zip(stream.features.split(size), model.offset(stream).split(size), strict=True):
            for _ in range(options.STEPS):
                logits = tuner.step(batch, lambda logits: entropy(logits).mean(), offset)
            predictions.append(logits)  # from before the last step
            if options.EPISODIC:
                tuner = new_tuner()
        return torch.cat(predictions).softmax(1), {}
