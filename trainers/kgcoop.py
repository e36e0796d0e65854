"""KgCoOp (Yao et al. 2023, "Visual-Language Prompt Tuning with Knowledge-guided Context Optimization")."""

from torch import Tensor
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Option
from fed.trainers.common import FederatedBaseline

from .coop import CoOp

__all__ = ["FedKgCoOp", "KgCoOp"]


@TRAINER_REGISTRY.register()
class KgCoOp(CoOp):
    """CoOp, held near the text features of the dataset's hand-written prompt.

    It uses CoOp's templates. For DTD, the code of KgCoOp and FedTPG has another, which is `DATASET.TEMPLATE "a photo of
    a {}, a type of texture."`.
    """

    uses_learned_class_features = True
    stacks_clients = True
    defaults = {
        "N_CTX": Option(4, at_least=1, at_most=1000),
        "W": Option(
            8.0,
            at_least=0,
            help="the weight of the penalty, which is one minus the mean cosine to the template's text features",
        ),
    }

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        learned = self.learned_class_features(classes)
        hand_written = self.clip.text.frozen(classes.template, classes.names)
        drift = 1 - (learned * hand_written).sum(-1).mean()
        logits = self.clip.logit_scale * batch.features @ learned.T
        return F.cross_entropy(logits, labels, reduction="none") + self.options.W * drift


@TRAINER_REGISTRY.register()
class FedKgCoOp(FederatedBaseline, KgCoOp):
    """KgCoOp, averaged by the server."""

    defaults = {}  # gives it KgCoOp's keys under its own name, TRAINER.FEDKGCOOP
