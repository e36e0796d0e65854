"""TPT (Shu et al. 2022, "Test-Time Prompt Tuning for Zero-Shot Generalization in Vision-Language Models")."""

from functools import partial

import torch
from torch import Tensor

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Stream
from fed.trainers.adapters.tuning import START, marginal_entropy, starting_prompt, tune_singly

__all__ = ["TPT"]


@ADAPTER_REGISTRY.register()
class TPT(Adapter):
    """For each image by itself, lowers the entropy of its most confident views' mean prediction."""

    defaults = {
        "LR": Option(5e-3, at_least=0, help="AdamW's learning rate, which is not comparable with SGD's"),
        "SHARE": Option(
            0.1, above=0, at_most=1, help="the share of the `TTA.VIEWS` views that are kept; at least one is"
        ),
        "STEPS": Option(1, at_least=1, help="steps on each image"),
        "START": START,
    }

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, dict[str, float | str]]:
        options = self.options
        tune = partial(
            tune_singly,
            model,
            starting_prompt(model, options.START),
            stream,
            share=options.SHARE,
            confident=True,
            loss=marginal_entropy,
            optimiser=partial(torch.optim.AdamW, lr=options.LR),
            steps=options.STEPS,
        )
        return stream.once_per_image(options.START, torch.arange(len(stream)), tune).softmax(1), {}
