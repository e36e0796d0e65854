"""pFedMoAP (Luo et al. 2025, "Mixture of Experts Made Personalized: Federated Prompt Learning for VLMs")."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt, Server, Upload, UserError
from fed.trainers.common import ContextTrainer, class_texts, initial_context

__all__ = ["pFedMoAP"]

_SCORE_SCALE = 10  # the reference code scales attention scores by this, in place of 1/√d
_POOL = "pool/"  # the prefix of the clients' contexts in the server's memory


@TRAINER_REGISTRY.register()
class pFedMoAP(ContextTrainer):
    """A shared prompt, mixed with other clients' prompts by a gate that stays on the client.

    A client is tested with the context that it last uploaded, its gate and its experts. Its class features are those of
    its own context. The paper defines no global model; ours is the averaged context with no experts.

    It picks the nearest experts, as the paper says, from the pool as it was when the round began. All gates start from
    the same weights. The `few_shot` preset is its authors' script, and `vit_b16` has their code's defaults.
    """

    experts: Tensor  # [EXPERTS − 1, M, D]: other clients' contexts, padded with zeros
    expert_count: Tensor  # how many of those rows are real
    personal = ("gate",)
    holds_from_other_clients = "other clients' prompts, as its experts"
    uses_learned_class_features = True
    defaults = {
        "N_CTX": Option(16, at_least=1, at_most=1000, help="tokens of each context"),
        "EXPERTS": Option(
            10,
            at_least=2,
            help="prompts in the mixture, the client's own included. In its first round a client has no others",
        ),
        "SELECT": Option(
            "nearest",
            choices=("nearest", "random"),
            help="which other clients' prompts a client gets: those nearest to its last upload, or random ones",
        ),
        "LAMBDA": Option(0.5, at_least=0, help="the weight of the plain logits of the client's own prompt"),
        "GATE_WIDTH": Option(
            128, at_least=1, at_most=10_000, help="how many evenly spaced coordinates of a feature the gate reads"
        ),
        "GATE_HEADS": Option(8, at_least=1, at_most=1000, help="heads of the gate's attention"),
        "GATE_LR": Option(
            0.01, at_least=0, help="the gate's constant learning rate. The rest of its optimiser follows `OPTIM`"
        ),
    }

    def build(self) -> None:
        options = self.options
        self.ctx = initial_context(self.clip, options.N_CTX)
        self._stride = max(1, self.clip.feature_width // options.GATE_WIDTH)
        width = len(range(0, self.clip.feature_width, self._stride))
        if width % options.GATE_HEADS:
            raise UserError(
                f"{self.config_node()}.GATE_HEADS is {options.GATE_HEADS}; it must divide the gate's {width}"
            )
        self.gate = _Gate(width, options.GATE_HEADS)
        self.register_buffer("experts", torch.zeros(options.EXPERTS - 1, *self.ctx.shape))
        self.register_buffer("expert_count", torch.tensor(0))
        self.expert_texts: dict[Classes, Tensor | None] = {}
        # Loading another client's state, or a new download, replaces the experts.
        self.register_load_state_dict_post_hook(lambda trainer, _: trainer.expert_texts.clear())

    def differentiated_prompt(self, classes: Classes) -> Prompt:
        return Prompt(self.ctx, class_texts(classes))

    def features_of_classes(self, classes: Classes) -> Tensor:
        """Those of the client's own prompt. The mixture's differ from image to image."""
        return self.learned_class_features(classes)

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        own, others = self.learned_class_features(classes), self._frozen_experts(classes)
        own_cosines = batch.features @ own.T
        if others is None:
            return self.clip.logit_scale * own_cosines
        images = batch.features[:, :: self._stride]
        mixed = self.gate(images, torch.cat([own[None], others])[..., :: self._stride])
        mixed_scores = (images[:, None] * mixed).sum(-1)
        return self.clip.logit_scale * (mixed_scores + self.options.LAMBDA * own_cosines)

    def _frozen_experts(self, classes: Classes) -> Tensor | None:
        """The other clients' text features, [experts, C, E], or None if there are none. Computed once per download."""
        if classes not in self.expert_texts:
            prompt = Prompt(self.experts[: int(self.expert_count)], class_texts(classes))
            self.expert_texts[classes] = self.clip.text.encode(prompt) if len(prompt.context) else None
        return self.expert_texts[classes]

    def own_learning_rates(self) -> dict[str, float]:
        return {"gate": self.options.GATE_LR}

    def server(self) -> Server:
        return _ExpertPool()

    def make_global(self) -> None:
        """The averaged context with no experts, which is how a client starts its first round."""


class _Gate(nn.Module):
    """For each class, the image attends to the experts' text features."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    def forward(self, images: Tensor, experts: Tensor) -> Tensor:
        """From images, [N, width], and experts, [experts, C, width], to mixed class features, [N, C, width]."""
        projected = self.query(images), self.key(experts), self.value(experts)
        query, key, value = (part.unflatten(-1, (self._heads, -1)) for part in projected)
        weights = (_SCORE_SCALE * torch.einsum("bhd,echd->bche", query, key)).softmax(-1)
        return self.output(torch.einsum("bche,echd->bchd", weights, value).flatten(2))


class _ExpertPool(Server):
    """A server that also keeps every client's latest context, and sends each client some of the others'.

    The pool changes only between rounds, so the order in which clients train cannot matter.
    """

    def receive(self, uploads: Mapping[str, Upload]) -> None:
        self.memory |= {_POOL + client: upload.tensors["ctx"] for client, upload in uploads.items()}

    def send(self, client: str) -> dict[str, Tensor]:
        if (own := self.memory.get(_POOL + client)) is None:
            return self.shared
        others = [self.memory[key] for key in sorted(self.memory) if key.startswith(_POOL) and key != _POOL + client]
        if self.options.SELECT == "nearest":
            others.sort(key=lambda other: other.dist(own).item())
        else:
            others = [others[at] for at in self.generator("experts", client, self.round - 1).permutation(len(others))]
        room = self.options.EXPERTS - 1
        experts = torch.stack([*others, *[torch.zeros_like(own)] * room][:room])
        return self.shared | {"experts": experts, "expert_count": torch.tensor(min(len(others), room))}

    def deploy(self, client: str) -> dict[str, Tensor]:
        """The client's own last upload, not the average, since that is the context that its gate has learned to mix."""
        return {"ctx": self.memory.get(_POOL + client, self.shared["ctx"])}
