"""The image tower: its final feature, the means of its blocks, and visual prompts."""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer
from torch import Tensor
from torch.nn import functional as F

from fed._errors import UserError

_RESNET_STAGES = 4  # without the stem


class ImageEncoder:
    def __init__(self, model: Any) -> None:
        self._model, self._tower = model, model.visual
        size = self._tower.preprocess_cfg["size"]
        self._size: tuple[int, int] = (size, size) if isinstance(size, int) else tuple(size)

    @cached_property
    def block_widths(self) -> tuple[int, ...]:
        """Of each block of a transformer, or each stage of a convolutional tower."""
        blank = torch.zeros(1, 3, *self._size, device=self._model.logit_scale.device)
        return tuple(block.shape[1] for block in self._with_blocks(blank)[1])

    def encode(self, pixels: Tensor, prompts: Tensor | None = None) -> Tensor:
        """Unit features, [N, E]. Gradients flow to the visual `prompts`, [J, M, width].

        The first M tokens follow the patches, and those of each later row replace them before the next block.
        """
        with ExitStack() as hooks:
            if prompts is not None:
                if not isinstance(self._tower, VisionTransformer):
                    raise UserError("visual prompts need a ViT; set MODEL.BACKBONE.NAME to one, such as ViT-B/16")
                transformer, length = self._tower.transformer, prompts.shape[1]
                hooks.enter_context(self._tower.ln_pre.register_forward_pre_hook(partial(_append, prompts[0], 0)))
                for block, prompt in zip(transformer.resblocks[1 : len(prompts)], prompts[1:], strict=True):
                    hooks.enter_context(block.register_forward_pre_hook(partial(_append, prompt, length)))
                # A tower that pools its patches must not take the prompts for some.
                hooks.enter_context(transformer.register_forward_hook(lambda _, __, tokens: tokens[:, :-length]))
            return F.normalize(self._model.encode_image(pixels), dim=-1)

    def _frozen(self, pixels: Tensor, blocks: bool) -> dict[str, Tensor]:
        """What the cache holds of these images, from one pass."""
        with torch.no_grad():
            if not blocks:
                return {"features": self._model.encode_image(pixels)}
            features, means = self._with_blocks(pixels)
            return {"features": features, "blocks": torch.cat(means, dim=1)}

    def _with_blocks(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        last = _RESNET_STAGES if isinstance(self._tower, ModifiedResNet) else None
        found = self._tower.forward_intermediates(pixels, indices=last)
        return found["image_features"], [grid.mean((2, 3)) for grid in found["image_intermediates"]]


def _append(prompt: Tensor, replaced: int, _module: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    tokens, *rest = inputs
    return torch.cat([tokens[:, : tokens.shape[1] - replaced], prompt.expand(len(tokens), -1, -1)], dim=1), *rest
