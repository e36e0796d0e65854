"""PLOT (Chen et al. 2023, "PLOT: Prompt Learning with Optimal Transport for Vision-Language Models")."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt
from fed.trainers.common import ContextTrainer, FederatedBaseline, class_texts, random_tokens
from fed.trainers.transport import SINKHORN_OPTIONS, transport

__all__ = ["PLOT", "FedPLOT"]


@TRAINER_REGISTRY.register()
class PLOT(ContextTrainer):
    """Several prompts, matched to an image's patches by optimal transport.

    The transport is FedOTP's balanced one. On a ViT it matches the last block's patch tokens; the authors' PLOT++,
    which adds visual prompts, is not built in. Its class features are the mean of the prompts' unit features, where
    their code takes the mean first. It was published on RN50, so `vit_b16` has only its schedule.
    """

    mode = "centralised"
    needs = ("patches", "features")
    uses_learned_class_features = True
    defaults = {
        "N": Option(4, at_least=1, at_most=100, help="prompts"),
        "N_CTX": Option(16, at_least=1, at_most=1000, help="tokens of each context"),
        "ADD_POOLED": Option(
            False,
            help="add the logits of the whole image's feature and the prompts' mean, as the reference code does on "
            "ImageNet",
        ),
        **SINKHORN_OPTIONS,
    }

    def build(self) -> None:
        self.ctx = nn.Parameter(random_tokens(self.options.N, self.options.N_CTX, self.clip.text.width))

    def differentiated_prompt(self, classes: Classes) -> Prompt:
        return Prompt(self.ctx, class_texts(classes))

    def features_of_classes(self, classes: Classes) -> Tensor:
        return F.normalize(self.learned_class_features(classes).mean(0), dim=-1)

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        options = self.options
        # [images, classes, prompts, patches]
        similarity = torch.einsum("bpe,nce->bcnp", batch.patches, self.learned_class_features(classes))
        plan = transport(similarity.detach(), options.EPS, None, options.THRESH, options.MAX_ITER)
        scores = (plan * similarity).sum((-2, -1))
        if options.ADD_POOLED:
            scores = scores + batch.features @ self.features_of_classes(classes).T
        return self.clip.logit_scale * scores


@TRAINER_REGISTRY.register()
class FedPLOT(FederatedBaseline, PLOT):
    """PLOT with four tokens in each prompt; the server averages them all.

    Its authors have no federated form, so this is the plain method under FedTPG's setting.
    """

    defaults = {"N_CTX": Option(4, at_least=1, at_most=1000)}
