"""A linear classifier on CLIP's frozen image features, trained by FedAvg."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Trainer

__all__ = ["LinearProbe"]


@TRAINER_REGISTRY.register()
class LinearProbe(Trainer):
    """A linear layer that starts as zero-shot CLIP. Classes that no client trains on keep their zero-shot weights."""

    def build(self) -> None:
        self.change = nn.Parameter(torch.zeros(len(self.classnames), self.clip.feature_width))

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        change = F.pad(self.change, (0, 0, 0, 1))[self.rows_of(classes)]  # the last row, of zeros, is for new classes
        weights = self.clip.text.frozen(classes.template, classes.names) + change
        return self.clip.logit_scale * batch.features @ weights.mT
