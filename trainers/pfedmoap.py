"""pFedMoAP (Luo et al. 2025, "Mixture of Experts Made Personalized: Federated Prompt Learning for VLMs")."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt, UserError
from fed.federation.messages import Message
from fed.federation.server import FedAvg
from fed.trainers.common import ContextTrainer, class_texts, initial_context
from fed.utils.seeding import generator
from fed.utils.tensor_files import Tensors

__all__ = ["pFedMoAP"]

_SCORE_SCALE = 10  # the reference code scales attention scores by this, in place of 1/√d
_POOL = "pool/"  # the prefix of the clients' contexts in the server's checkpoint


@TRAINER_REGISTRY.register()
class pFedMoAP(ContextTrainer):
    """A shared prompt, mixed with other clients' prompts by a gate that stays on the client."""

    experts: Tensor  # [EXPERTS − 1, M, D]: other clients' contexts, padded with zeros
    expert_count: Tensor  # how many of those rows are real
    personal = ("gate",)
    holds_from_other_clients = "other clients' prompts, as its experts"
    uses_learned_class_features = True
    defaults = {
        "N_CTX": Option(16, at_least=1, help="tokens of each context"),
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
        "GATE_WIDTH": Option(128, at_least=1, help="how many evenly spaced coordinates of a feature the gate reads"),
        "GATE_HEADS": Option(8, at_least=1, help="heads of the gate's attention"),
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

    def make_server(self, shared: Tensors, by_size: bool, seed: int) -> FedAvg:
        selection_seed = seed if self.options.SELECT == "random" else None
        return _ExpertPool(shared, by_size, len(self.experts), selection_seed)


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


class _ExpertPool(FedAvg):
    """A server that also keeps every client's latest context, and sends each client some of the others'.

    The pool changes only between rounds, so the order in which clients train cannot matter.

    Args:
        shared, by_size: as for `FedAvg`.
        downloads: how many other clients' contexts a client gets.
        seed: for choosing them at random. With None, the nearest to the client's own are chosen.
    """

    def __init__(self, shared: Tensors, by_size: bool, downloads: int, seed: int | None) -> None:
        super().__init__(shared, by_size)
        self._downloads, self._seed = downloads, seed
        self._pool: Tensors = {}
        self._rounds = 0

    def send(self, client: str) -> Tensors:
        if client not in self._pool:
            return self.shared
        own, others = self._pool[client], sorted(set(self._pool) - {client})
        if self._seed is None:
            others.sort(key=lambda other: self._pool[other].dist(own).item())
        else:
            generator(self._seed, "experts", client, self._rounds).shuffle(others)
        chosen = [self._pool[other] for other in others[: self._downloads]]
        padding = [torch.zeros_like(own)] * (self._downloads - len(chosen))
        experts = torch.stack(chosen + padding)
        return self.shared | {"experts": experts, "expert_count": torch.tensor(len(chosen))}

    def deploy(self, client: str) -> Tensors:
        """The client's own last upload, not the average, since that is the context that its gate has learned to mix."""
        return {"ctx": self._pool[client]} if client in self._pool else self.shared

    def merge(self, uploads: Mapping[str, Message]) -> None:
        super().merge(uploads)
        self._pool |= {client: upload.tensors["ctx"].cpu() for client, upload in uploads.items()}
        self._rounds += 1

    def state(self) -> Tensors:
        pool = {f"{_POOL}{client}": context for client, context in self._pool.items()}
        return self.shared | pool | {"rounds": torch.tensor(self._rounds)}

    def restore(self, state: Tensors) -> None:
        self.shared, self._rounds = {"ctx": state["ctx"]}, int(state["rounds"])
        self._pool = {key.removeprefix(_POOL): context for key, context in state.items() if key.startswith(_POOL)}
