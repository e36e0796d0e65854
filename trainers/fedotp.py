"""FedOTP (Li et al. 2024, "Global and Local Prompts Cooperation via Optimal Transport for Federated Learning")."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt
from fed.trainers.common import ContextTrainer, class_texts, initial_context
from fed.trainers.transport import SINKHORN_OPTIONS, transport

__all__ = ["FedOTP"]


@TRAINER_REGISTRY.register()
class FedOTP(ContextTrainer):
    """A global and a local prompt, matched to an image's patches by unbalanced optimal transport.

    Every client is in the first round, and is tested with the averaged global context and its own local one. The paper
    defines no global model; ours has the global context in the place of the local one. Its class features are the mean
    of the two prompts'.

    Unlike its authors' code, the transport runs in double precision and stops for each image and class separately. The
    `few_shot` preset is their script: RN50, 16 shots in batches of 16, and `EPS` 0.01. `vit_b16` has their code's
    defaults.
    """

    personal = ("local_ctx",)
    needs = ("patches",)
    first_round_needs_all = True
    uses_learned_class_features = True
    defaults = {
        "N_CTX": Option(16, at_least=1, at_most=1000, help="tokens of each of the two contexts"),
        "GAMMA": Option(0.8, above=0, at_most=1, help="the mass that is transported from the prompts to the patches"),
        "BALANCED": Option(False, help="use plain Sinkhorn, in which every patch takes its full share"),
        **SINKHORN_OPTIONS,
    }

    def build(self) -> None:
        self.ctx, self.local_ctx = (initial_context(self.clip, self.options.N_CTX) for _ in range(2))

    def differentiated_prompt(self, classes: Classes) -> Prompt:
        return Prompt(torch.stack([self.ctx, self.local_ctx]), class_texts(classes))

    def features_of_classes(self, classes: Classes) -> Tensor:
        return F.normalize(self.learned_class_features(classes).mean(0), dim=-1)

    def make_global(self) -> None:
        """The paper defines no global model. Ours has the global prompt in the local one's place."""
        self.local_ctx.copy_(self.ctx)

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        options = self.options
        # [images, classes, prompts, patches]
        similarity = torch.einsum("bpe,nce->bcnp", batch.patches, self.learned_class_features(classes))
        mass = None if options.BALANCED else options.GAMMA
        plan = transport(similarity.detach(), options.EPS, mass, options.THRESH, options.MAX_ITER)
        return self.clip.logit_scale * (plan * similarity).sum((-2, -1))
