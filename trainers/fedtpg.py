"""FedTPG (Qiu et al. 2024, "Federated Text-driven Prompt Generation for Vision-Language Models")."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Classes, Option, Prompt, Trainer, UserError
from fed.trainers.common import class_texts

__all__ = ["FedTPG"]


@TRAINER_REGISTRY.register()
class FedTPG(Trainer):
    """A shared generator writes one context for whichever set of class names is being told apart.

    Its authors' code moves a client's cosine schedule only when that client is drawn, so with a tenth of the clients in
    each round the rate hardly falls. `FED.SCHEDULE client` does the same.
    """

    presets_from = "FedCSAP"
    stacks_clients = True
    defaults = {
        "N_CTX": Option(4, at_least=1, at_most=1000, help="tokens of the generated context"),
        "HEADS": Option(4, at_least=1, at_most=1000, help="heads of the generator's attention"),
    }

    def build(self) -> None:
        width, heads = self.clip.text.width, self.options.HEADS
        if width % heads:
            raise UserError(f"{self.config_node()}.HEADS is {heads}; it must divide the text tower's width, {width}")
        self.generator = _Generator(self.options.N_CTX, width, self.clip.feature_width, heads)

    def prompt(self, classes: Classes) -> Prompt | None:
        return self.text_prompt(classes)

    def tokens_to_inspect(self, classes: Classes) -> dict[str, Tensor]:
        return {"the generated context": self.text_prompt(classes).context}

    def text_prompt(self, classes: Classes) -> Prompt:
        """The prompt whose context, [M, D], the generator writes from these class names."""
        return Prompt(self.generator(self.clip.text.frozen("{}", classes.names)), class_texts(classes))


class _Generator(nn.Module):
    """Learned queries attend to the text features of the class names, and a gated feed-forward layer follows."""

    def __init__(self, length: int, width: int, name_width: int, heads: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(0.02 * torch.randn(length, width))
        self.query_norm, self.name_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(name_width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, kdim=name_width, vdim=name_width)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, names: Tensor) -> Tensor:
        """From the names' features, [C, E], to a context, [M, D]. The queries are not added back as a residual."""
        names = self.name_norm(names)
        # Asking for the weights too avoids the fused kernel, which `torch.vmap` would call once for each client.
        attended, _ = self.attention(self.query_norm(self.queries), names, names, average_attn_weights=False)
        values, gates = self.widen(self.norm(attended)).chunk(2, dim=-1)
        return attended + self.narrow(values * F.gelu(gates))
