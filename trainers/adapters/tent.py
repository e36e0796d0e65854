"""TENT (Wang et al. 2021, "Tent: Fully Test-Time Adaptation by Entropy Minimization")."""

from functools import partial

import torch
from torch import Tensor

from fed import ADAPTER_REGISTRY, Deployed, Option, Stream
from fed.clip.cohorts import Routine
from fed.testtime.adapter import Readings, SteppingAdapter
from fed.trainers.adapters.tuning import Tuner, entropy

__all__ = ["TENT"]


@ADAPTER_REGISTRY.register()
class TENT(SteppingAdapter):
    """Batch by batch, lowers the entropy of the local prompt's predictions."""

    defaults = {
        "LR": Option(1e-3, at_least=0, help="Adam's learning rate, which is not comparable with SGD's"),
        "BATCH_SIZE": Option(-1, at_least=1, help="images in a step; -1 is the training batch size. TENT's own is 200"),
        "STEPS": Option(1, at_least=1, help="steps on each batch"),
        "EPISODIC": Option(
            False,
            help="start anew on every batch. With only one step, the predictions are then those of the unadapted "
            "prompt",
        ),
    }

    def predict_in_steps(self, model: Deployed, stream: Stream) -> Routine[tuple[Tensor, Readings]]:
        options, predictions = self.options, []
        # A ViT has no BatchNorm, whose scales and shifts TENT would tune, so the context is tuned instead.
        new_tuner = partial(Tuner, model, model.local_prompt, partial(torch.optim.Adam, lr=options.LR))
        tuner = new_tuner()
        size = model.batch_size if options.BATCH_SIZE < 0 else options.BATCH_SIZE
        for batch in stream.features.split(size):
            for _ in range(options.STEPS):
                logits = yield from tuner.step(batch, lambda logits: entropy(logits).mean())
            predictions.append(logits)  # from before the last step
            if options.EPISODIC:
                tuner = new_tuner()
        return torch.cat(predictions).softmax(1), {}
