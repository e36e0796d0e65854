"""TPT (Shu et al. 2022, "Test-Time Prompt Tuning for Zero-Shot Generalization in Vision-Language Models")."""

from functools import partial

import torch
from torch import Tensor

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream
from fed.trainers.adapters.tuning import SHARE, START, marginal_entropy, needs_of, tune_singly

__all__ = ["TPT"]


@ADAPTER_REGISTRY.register()
class TPT(Adapter):
    """For each image by itself, lowers the entropy of its most confident views' mean prediction.

    Its views are COTE's, without the AugMix that its authors' code adds on some datasets.
    """

    switched_off = {"LR": 0.0}
    defaults = {
        "LR": Option(5e-3, at_least=0, help="AdamW's learning rate, which is not comparable with SGD's"),
        "SHARE": SHARE,
        "STEPS": Option(1, at_least=1, at_most=10_000, help="steps on each image"),
        "START": START,
    }

    @property
    def needs(self) -> list[str]:
        return needs_of(self.options.START, "prompt")

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        options = self.options
        logits = tune_singly(
            model,
            options.START,
            stream,
            torch.arange(len(stream)),
            share=options.SHARE,
            confident=True,
            loss=marginal_entropy,
            penalty=self.penalty,
            optimiser=partial(torch.optim.AdamW, lr=options.LR),
            steps=options.STEPS,
        )
        return logits.softmax(1), {}

    def penalty(self, class_features: Tensor) -> Tensor | float:
        """What a subclass adds to the loss, from the class features: [..., C, E] → [...]."""
        return 0.0
