"""FedPGP (Cui et al. 2024, "Harmonizing Generalization and Personalization in Federated Prompt Learning")."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt
from fed.trainers.common import ContextTrainer, class_texts, initial_context, random_tokens

__all__ = ["FedPGP"]


@TRAINER_REGISTRY.register()
class FedPGP(ContextTrainer):
    """A global prompt that CLIP's own text features guide, plus a personal term of low rank.

    Every client is in the first round. The global model is the global context alone.

    Its authors' code draws the global prompt towards "X X … X dog.", the placeholders that its context overwrites. Our
    default is the dataset's template; `ANCHOR placeholders`, which `few_shot` sets, does as their code. Their script
    also asks for two prompts, which gives each class a second logit that is never the label. Ours has one, as their
    code has by default. Otherwise `few_shot` is that script, whose μ is 0.5 where the paper has 1.
    """

    personal = ("u", "v")
    first_round_needs_all = True
    uses_learned_class_features = True
    stacks_clients = True
    defaults = {
        "N_CTX": Option(16, at_least=1, at_most=1000, help="context tokens"),
        "BOTTLENECK": Option(4, at_least=1, at_most=1000, help="the rank of the personal term"),
        "MU": Option(1.0, at_least=0, help="μ, the weight of the contrastive loss"),
        "TEMP": Option(0.5, at_least=0.001, help="the temperature of the contrastive loss"),
        "ANCHOR": Option(
            "template",
            choices=("template", "placeholders"),
            help="what the global prompt is drawn towards: the dataset's template, or, as in the reference code, "
            'the class name after `N_CTX` times "X"',
        ),
    }

    def build(self) -> None:
        length, rank = self.options.N_CTX, self.options.BOTTLENECK
        self.ctx = initial_context(self.clip, length)
        self.u = nn.Parameter(random_tokens(length, rank))
        self.v = nn.Parameter(random_tokens(rank, self.clip.text.width))

    def prompt(self, classes: Classes) -> Prompt:
        return Prompt(self.ctx + self.u @ self.v, class_texts(classes))

    def differentiated_prompt(self, classes: Classes) -> Prompt:
        """The personal context and the global one."""
        personal = self.prompt(classes)
        return personal.with_context(torch.stack([personal.context, self.ctx]))

    def features_of_classes(self, classes: Classes) -> Tensor:
        return self.learned_class_features(classes)[0]

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        options = self.options
        personal, shared = self.learned_class_features(classes)
        template = classes.template if options.ANCHOR == "template" else "X " * options.N_CTX + "{}."
        anchor = self.clip.text.frozen(template, classes.names)
        # For each class, the global feature's positive is the anchor, and its negative is the personal feature.
        positive, negative = (shared * anchor).sum(-1), (shared * personal).sum(-1)
        contrastive = F.softplus((negative - positive) / options.TEMP).mean()
        logits = self.clip.logit_scale * batch.features @ personal.T
        return F.cross_entropy(logits, labels, reduction="none") + options.MU * contrastive

    def make_global(self) -> None:
        """The global prompt, with no personal term."""
        self.u.zero_()
