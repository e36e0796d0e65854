"""CoOp (Zhou et al. 2022, "Learning to Prompt for Vision-Language Models")."""

import torch
from torch import nn

from fed import TRAINER_REGISTRY, Classes, Option, Prompt, Trainer

__all__ = ["CoOp"]


@TRAINER_REGISTRY.register()
class CoOp(Trainer):
    """One learned context in front of every class name."""

    mode = "centralised"
    defaults = {
        "N_CTX": Option(16, at_least=1),
        "CTX_INIT": "",  # words to start from; their tokens then set the length
    }

    def build(self) -> None:
        if words := self.options.CTX_INIT.replace("_", " ").strip():
            self.ctx = nn.Parameter(self.clip.text.embed(words))
        else:
            self.ctx = nn.Parameter(0.02 * torch.randn(self.options.N_CTX, self.clip.text.width))

    def prompt(self, classes: Classes) -> Prompt:
        return Prompt(self.ctx, tuple(f"{name}." for name in classes.names))
