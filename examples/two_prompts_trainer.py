"""A trainer with a global and a personal prompt. It also uses the round, a rate of its own, and the log.

fedprompt train --import examples/two_prompts_trainer.py --trainer TwoPrompts --dataset demo TTA.METHODS Blend
"""

from torch import Tensor, nn
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt, Trainer


@TRAINER_REGISTRY.register()
class TwoPrompts(Trainer):
    """A class's feature is the mean of two prompts', and the personal one is held less and less to the global one."""

    defaults = {
        "PULL": Option(1.0, at_least=0, help="the weight of the prompts' disagreement in the first round"),
        "PERSONAL_LR": Option(0.002, at_least=0, help="the personal prompt's constant learning rate"),
    }
    personal = ("personal_ctx",)

    def build(self) -> None:
        self.ctx = nn.Parameter(self.clip.text.embed("a photo of a"))
        self.personal_ctx = nn.Parameter(self.clip.text.embed("a photo of a"))

    def features_of_classes(self, classes: Classes) -> Tensor:
        texts = tuple(f"{name}." for name in classes.names)
        shared, own = (self.clip.text.encode(Prompt(context, texts)) for context in (self.ctx, self.personal_ctx))
        return F.normalize(shared + own, dim=1)

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        distance = (self.personal_ctx - self.ctx.detach()).square().sum()
        self.log("distance", distance)
        pull = self.options.PULL * (1 - (self.round - 1) / self.rounds)
        return super().loss(classes, batch, labels) + pull * distance

    def own_learning_rates(self) -> dict[str, float]:
        return {"personal_ctx": self.options.PERSONAL_LR}

    def make_global(self) -> None:
        self.personal_ctx.copy_(self.ctx)
