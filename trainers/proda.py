"""ProDA (Lu et al. 2022, "Prompt Distribution Learning")."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt
from fed.trainers.common import ContextTrainer, FederatedBaseline, class_texts, random_tokens

__all__ = ["FedProDA", "ProDA"]


@TRAINER_REGISTRY.register()
class ProDA(ContextTrainer):
    """A collection of prompts, whose text features estimate a Gaussian over each class's weights.

    Its authors published no code. Ours follows the version in LAMDASZ-ML/BMIP: a diagonal covariance, divided by one
    more than the number of prompts. That version leaves the orthogonality loss out, and FLIP's weighs it by 1. `LAMBDA`
    and the preset's schedule have not been checked against the paper. The prompts are shuffled in each epoch or round.
    """

    mode = "centralised"
    defaults = {
        "N": Option(
            32,
            at_least=2,
            at_most=1000,
            help="prompts. A quarter have the class name in front, a quarter in the middle, and the rest at the end",
        ),
        "N_CTX": Option(16, at_least=1, at_most=1000, help="tokens of each context"),
        "PROMPT_BATCH": Option(4, at_least=1, at_most=1000, help="prompts that estimate the Gaussian in one step"),
        "LAMBDA": Option(0.1, at_least=0, help="λ, the weight of the loss that keeps the prompts apart"),
    }

    def build(self) -> None:
        self.ctx = nn.Parameter(random_tokens(self.options.N, self.options.N_CTX, self.clip.text.width))
        # Plain numbers, so that drawing prompts never waits for a GPU. A client's turn begins with loading its state.
        self._seed, self._steps = int(torch.randint(2**31, ())), 0
        self.register_load_state_dict_post_hook(lambda trainer, _: setattr(trainer, "_steps", 0))

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        return self.clip.logit_scale * batch.features @ self._weights(classes, range(self.options.N)).mean(0).T

    def features_of_classes(self, classes: Classes) -> Tensor:
        return F.normalize(self._weights(classes, range(self.options.N)).mean(0), dim=-1)

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        """An upper bound on the cross-entropy that is expected under the Gaussian, plus semantic orthogonality."""
        images, weights = self.clip.logit_scale * batch.features, self._weights(classes, self._drawn())
        mean = weights.mean(0)
        # As in the reference code, coordinates are independent, and the divisor is one more than the count.
        spread = (weights - mean) / (len(weights) + 1) ** 0.5
        variance = images.square() @ spread.square().sum(0).T  # of each logit, [N, C]
        covariance = torch.einsum("pbe,pce->bc", images.square() * spread[:, labels], spread)  # with the label's logit
        of_margin = variance + variance.gather(1, labels[:, None]) - 2 * covariance
        bound = F.cross_entropy(images @ mean.T + of_margin / 2, labels, reduction="none")

        nameless = self.clip.text.encode(Prompt(self.ctx, (".",)))[:, 0]
        overlap = (nameless @ nameless.T).triu(1).abs().sum() / (len(nameless) * (len(nameless) - 1) / 2)
        return bound + self.options.LAMBDA * overlap

    def before_step(self, classes: Classes, batch: Batch, labels: Tensor) -> None:
        self._steps += 1

    def _drawn(self) -> list[int]:
        """This step's prompts. The collection is shuffled, alike on all clients, and used a batch at a time."""
        count, size = self.options.N, min(self.options.PROMPT_BATCH, self.options.N)
        cycle, place = divmod(self._steps, count // size)
        order = random.Random(f"{self._seed} {self.round} {cycle}").sample(range(count), count)
        return order[place * size : (place + 1) * size]

    def _weights(self, classes: Classes, prompts: Sequence[int]) -> Tensor:
        """The unit text features of these prompts, [P, C, E], from one call for each position of the class name."""
        contexts, quarter, by_position = self.ctx.unbind(), self.options.N // 4, dict[int | None, list[Tensor]]()
        for prompt in prompts:
            name_at = 0 if prompt < quarter else self.options.N_CTX // 2 if prompt < 2 * quarter else None
            by_position.setdefault(name_at, []).append(contexts[prompt])
        groups = (Prompt(torch.stack(some), class_texts(classes), name_at=at) for at, some in by_position.items())
        return torch.cat([self.clip.text.encode(group) for group in groups])


@TRAINER_REGISTRY.register()
class FedProDA(FederatedBaseline, ProDA):
    """ProDA with four tokens in each prompt; the server averages them all.

    Its authors have no federated form, so this is the plain method under FedTPG's setting.
    """

    defaults = {"N_CTX": Option(4, at_least=1, at_most=1000)}
