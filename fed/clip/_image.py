"""The image tower: its final feature, the means of its blocks, its patch tokens, and visual prompts."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn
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
        return tuple(block.shape[1] for block in self._with_blocks(self._blank())[1])

    @cached_property
    def _patch_bytes(self) -> int:
        return self._frozen(self._blank(), ["patches"])["patches"].nbytes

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

    def _frozen(self, pixels: Tensor, parts: Collection[str] = ()) -> dict[str, Tensor]:
        """The features and these other parts, as the cache holds them, from one pass."""
        found: dict[str, Tensor] = {}

        def keep_patches(_module: object, _inputs: object, tokens: Tensor) -> None:
            patches = tokens[:, 1:]
            if isinstance(self._tower, VisionTransformer):
                patches = self._tower.ln_post(patches) @ self._tower.proj
            found["patches"] = F.normalize(patches, dim=-1).half()  # they are by far the largest part

        with torch.no_grad(), ExitStack() as hooks:
            if "patches" in parts:
                hooks.enter_context(self._last_with_patches().register_forward_hook(keep_patches))
            if "blocks" not in parts:
                return {"features": self._model.encode_image(pixels)} | found
            features, means = self._with_blocks(pixels)
            return {"features": features, "blocks": torch.cat(means, dim=1)} | found

    def _last_with_patches(self) -> nn.Module:
        if isinstance(self._tower, ModifiedResNet):
            return self._tower.attnpool.c_proj
        if isinstance(self._tower, VisionTransformer) and self._tower.attn_pool is None:
            return self._tower.transformer.resblocks[-1]
        raise UserError("patch tokens need one of CLIP's own image towers; set MODEL.BACKBONE.NAME to ViT-B/16 or RN50")

    def _blank(self) -> Tensor:
        return torch.zeros(1, 3, *self._size, device=self._model.logit_scale.device)

    def _with_blocks(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        last = _RESNET_STAGES if isinstance(self._tower, ModifiedResNet) else None
        found = self._tower.forward_intermediates(pixels, indices=last)
        return found["image_features"], [grid.mean((2, 3)) for grid in found["image_intermediates"]]


def _append(prompt: Tensor, replaced: int, _module: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    tokens, *rest = inputs
    return torch.cat([tokens[:, : tokens.shape[1] - replaced], prompt.expand(len(tokens), -1, -1)], dim=1), *rest
