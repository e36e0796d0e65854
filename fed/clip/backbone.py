"""The frozen CLIP that all clients share."""

import hashlib
from functools import cached_property
from typing import Any

import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from torch import Tensor

from fed.clip.image import ImageEncoder
from fed.clip.memory import MemoryBudget
from fed.clip.precision import PRECISIONS
from fed.clip.text import Prompt, TextEncoder
from fed.clip.weights import load_model
from fed.utils.hashing import digest


class Backbone:
    """Not a torch module, so that a trainer holding one saves, uploads and trains none of it."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        device: torch.device | str = "cpu",
        *,
        precision: str = "fp32",
        memory_gb: float = 0,
    ) -> None:
        self.device = torch.device(device)
        self.precision, self.budget = precision, MemoryBudget(self.device, memory_gb)
        self.model = model.eval().requires_grad_(False).to(self.device)
        self.preprocessing = dict(model.visual.preprocess_cfg)
        self.preprocess = image_transform_v2(PreprocessCfg(**self.preprocessing), is_train=False)
        self.text = TextEncoder(self.model, tokenizer, PRECISIONS[precision], self.budget)
        self.image = ImageEncoder(self.model, PRECISIONS[precision], self.budget)
        self.logit_scale: Tensor = self.model.logit_scale.exp()

    def logits(self, features: Tensor, prompt: Prompt) -> Tensor:
        """Class scores of unit image features: [N, E] → [N, C], or [B, N, E] → [B, N, C] for B contexts."""
        return self.logit_scale * features @ self.text.encode(prompt).mT

    @cached_property
    def feature_width(self) -> int:
        return self.text.frozen("{}", ("a",)).shape[-1]

    @cached_property
    def identity(self) -> str:
        """Changes with the weights, their precision, the layers around them or the preprocessing."""
        weights = hashlib.sha256()
        for name, tensor in sorted(self.model.state_dict().items()):
            weights.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            weights.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        # What weights do not show. Read from attributes, since a module's repr changes between releases.
        structure = sorted(
            (name, fact, str(value))
            for name, module in self.model.named_modules()
            for fact, value in vars(module).items()
            if fact in ("num_heads", "eps", "pool_type", "final_ln_after_pool", "approximate")
        )
        activations = sorted({type(module).__name__ for module in self.model.modules()} & {"GELU", "QuickGELU"})
        return digest(weights.hexdigest(), structure, activations, self.preprocessing)


def load_backbone(name: str, use_cuda: bool = True, precision: str = "fp32", memory_gb: float = 0) -> Backbone:
    device = "cuda" if use_cuda and torch.cuda.is_available() else "cpu"
    return Backbone(*load_model(name), device, precision=precision, memory_gb=memory_gb)
