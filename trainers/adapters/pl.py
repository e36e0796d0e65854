"""PL (Lee 2013, "Pseudo-Label"), applied at test time."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Stream

from ._tuning import Tuner, rate

__all__ = ["PL"]


@ADAPTER_REGISTRY.register()
class PL(Adapter):
    """Batch by batch, trains the local prompt on its own predictions."""

    defaults = {
        "LR": Option(-1.0, at_least=0),  # -1: the training rate
        "BATCH_SIZE": Option(-1, at_least=1),  # -1: the training batch
        "THRESHOLD": Option(0.0, at_least=0, at_most=1),
    }

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, dict[str, float | str]]:
        def as_in_training(contexts: list[Tensor]) -> Optimizer:
            return model._optimisation.optimiser({"context": contexts[0]}, rate(self.options.LR, model), {})

        tuner = Tuner(model, model.local_prompt, as_in_training)
        size = model.batch_size if self.options.BATCH_SIZE < 0 else self.options.BATCH_SIZE
        return torch.cat([tuner.step(batch, self._loss) for batch in stream.features.split(size)]).softmax(1), {}

    def _loss(self, logits: Tensor) -> Tensor | None:
        confidence, labels = logits.softmax(1).max(1)
        kept = confidence > self.options.THRESHOLD
        return F.cross_entropy(logits[kept], labels[kept]) if kept.any() else None
