"""PromptFolio (Pan et al. 2024, "Federated Learning from Vision-Language Foundation Models")."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt
from fed.trainers.common import ContextTrainer, class_texts, initial_context

__all__ = ["PromptFolio"]


@TRAINER_REGISTRY.register()
class PromptFolio(ContextTrainer):
    """A global and a local prompt, whose text features are mixed in fixed shares.

    The global model is the global context alone. The `few_shot` preset is its authors' script, and `vit_b16` has their
    code's defaults.
    """

    personal = ("local_ctx",)
    uses_learned_class_features = True
    stacks_clients = True
    defaults = {
        "N_CTX": Option(8, at_least=1, at_most=1000, help="tokens of each of the two contexts"),
        "THETA": Option(
            0.4, at_least=0, at_most=1, help="θ, the local prompt's share: 0 is PromptFL, and 1 is CoOp on each client"
        ),
    }

    def build(self) -> None:
        self.ctx, self.local_ctx = (initial_context(self.clip, self.options.N_CTX) for _ in range(2))

    def differentiated_prompt(self, classes: Classes) -> Prompt:
        return Prompt(torch.stack([self.ctx, self.local_ctx]), class_texts(classes))

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        return self.clip.logit_scale * batch.features @ self._portfolio(classes).T

    def features_of_classes(self, classes: Classes) -> Tensor:
        return F.normalize(self._portfolio(classes), dim=-1)

    def _portfolio(self, classes: Classes) -> Tensor:
        """The mixture of the two prompts' unit features, [C, E]. The logits take it as it is, shorter than 1."""
        shared, local = self.learned_class_features(classes)
        return (1 - self.options.THETA) * shared + self.options.THETA * local

    def make_global(self) -> None:
        """The global prompt alone, which is the portfolio at θ = 0."""
        self.local_ctx.copy_(self.ctx)
