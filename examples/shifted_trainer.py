"""A trainer of your own.

fedprompt train --import examples/shifted_trainer.py --trainer Shifted --dataset demo TRAINER.SHIFTED.N_CTX 8
"""

import torch
from torch import Tensor, nn

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt, Trainer


@TRAINER_REGISTRY.register()
class Shifted(Trainer):
    """A shared context, plus a small shift that stays on each client."""

    # The keys TRAINER.SHIFTED.N_CTX and TRAINER.SHIFTED.PENALTY.
    defaults = {
        "N_CTX": Option(4, at_least=1, help="context tokens"),
        "PENALTY": Option(0.1, help="the weight of the shift's squared length in the loss"),
    }
    personal = ("shift",)

    def build(self) -> None:
        self.ctx = nn.Parameter(0.02 * torch.randn(self.options.N_CTX, self.clip.text.width))
        self.shift = nn.Parameter(torch.zeros(self.clip.text.width))

    def prompt(self, classes: Classes) -> Prompt:
        return Prompt(self.ctx + self.shift, tuple(f"{name}." for name in classes.names))

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        return super().loss(classes, batch, labels) + self.options.PENALTY * self.shift.square().sum()

    def make_global(self) -> None:
        """The shared context with no shift, which is how `build` left it."""
