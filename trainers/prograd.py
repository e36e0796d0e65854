"""ProGrad (Zhu et al. 2023, "Prompt-aligned Gradient for Prompt Tuning")."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Option
from fed.trainers.common import FederatedBaseline

from .coop import CoOp

__all__ = ["FedProGrad", "ProGrad"]

_NEGLIGIBLE = 1e-3  # as a share of the length of the labels' gradient


@TRAINER_REGISTRY.register()
class ProGrad(CoOp):
    """CoOp, without the part of each gradient that leads away from zero-shot CLIP's predictions.

    Its authors' code starts the context from each dataset's template, with a suffix such as "a type of pet" moved to
    the front. Ours starts from `CTX_INIT` and takes zero-shot predictions from `DATASET.TEMPLATE`; set both to match
    theirs. Ours removes almost nothing while the prompt still equals the template, when the divergence's gradient is
    only rounding error. It was published on RN50, so `vit_b16` has only its schedule.
    """

    defaults = {
        "N_CTX": Option(4, at_least=1, at_most=1000, help="context tokens; ProGrad's own presets have 16"),
        "CTX_INIT": Option(
            "a photo of a",
            help="the context starts as these words, after as many zero tokens as make it `N_CTX` long. With no "
            "words it is random",
        ),
        "LAMBDA": Option(1.0, at_least=0, help="λ, the share of the conflicting part that is removed; 0 is CoOp"),
        "T": Option(1.0, at_least=0.001, help="the temperature of both predictions in the divergence"),
    }

    def build(self) -> None:
        super().build()
        if self.options.CTX_INIT and (missing := self.options.N_CTX - len(self.ctx)) > 0:
            self.ctx = nn.Parameter(F.pad(self.ctx.detach(), (0, 0, missing, 0)))

    def before_step(self, classes: Classes, batch: Batch, labels: Tensor) -> None:
        options, gradient = self.options, self.ctx.grad
        assert gradient is not None
        zero_shot = self.clip.logit_scale * batch.features @ self.clip.text.frozen(classes.template, classes.names).T
        # This cross-entropy has the gradient of the paper's KL divergence. Only its direction is used.
        divergence = F.cross_entropy(self.logits(classes, batch) / options.T, (zero_shot / options.T).softmax(1))
        (general,) = torch.autograd.grad(divergence, self.ctx)
        # Where the prompt still equals the template, this gradient is only rounding, and must not set a direction.
        general = general / general.norm().clamp(min=_NEGLIGIBLE * gradient.norm()).clamp(min=1e-30)
        conflict = (gradient * general).sum().clamp(max=0)
        gradient -= options.LAMBDA * conflict * general


@TRAINER_REGISTRY.register()
class FedProGrad(FederatedBaseline, ProGrad):
    """ProGrad, averaged by the server.

    Its authors have no federated form, so this is the plain method under FedTPG's setting.
    """

    defaults = {}  # gives it ProGrad's keys under its own name, TRAINER.FEDPROGRAD
