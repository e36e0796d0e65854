"""The demo's backbone: a tiny CLIP, trained on the spot on digits that no client holds."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from safetensors.torch import save
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from fed.datasets.demo_parts.digits import (
    CLASS_NAMES,
    HUE_DEGREES,
    IMAGE_SIZE,
    Digits,
    class_labels,
    paint,
    split_digits,
)
from fed.utils.progress import progress
from fed.utils.seeding import generator, seeded_torch

_MODEL_CFG: dict[str, Any] = {
    "embed_dim": 64,
    # With smaller patches, training this short learns only the colour.
    "vision_cfg": {"image_size": IMAGE_SIZE, "patch_size": 16, "width": 64, "head_width": 16, "layers": 2},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 64, "heads": 4, "layers": 2},
}
_PIXEL_MEAN = 0.2
_PIXEL_STD = 0.3
_PREPROCESS_CFG = {
    "mean": [_PIXEL_MEAN] * 3,
    "std": [_PIXEL_STD] * 3,
    "interpolation": "bicubic",
    "resize_mode": "shortest",
}
# Their lengths differ so that the text tower cannot find a class name by its position.
_TEMPLATES = ("a photo of a {}.", "{}.", "a handwritten {}.", "a small drawing of the digit {}.")
_BATCH_SIZE = 128
_PEAK_LEARNING_RATE = 1e-3
_MAX_GRADIENT_NORM = 1.0


def write_backbone(folder: Path, steps: int = 380) -> None:
    """Train the model and save it as a folder that open_clip loads with `local-dir:`."""
    (folder / "open_clip_model.safetensors").write_bytes(save(_train(steps).state_dict()))
    config = {"model_cfg": _MODEL_CFG, "preprocess_cfg": _PREPROCESS_CFG}
    (folder / "open_clip_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


@torch.enable_grad()
def _train(steps: int) -> open_clip.CLIP:
    with seeded_torch("demo", "backbone weights"):
        model = open_clip.CLIP(**_MODEL_CFG)
    # The vocabulary is most of the weights, and random vectors tell its words apart well enough.
    model.token_embedding.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_LEARNING_RATE, total_steps=steps)

    digits, _ = split_digits()
    tokenizer = open_clip.SimpleTokenizer()
    prompts = [tokenizer([template.format(name) for name in CLASS_NAMES]) for template in _TEMPLATES]
    rng = generator("demo", "backbone batches")
    for step in progress("Training the demo's backbone", "step", range(steps)):
        images, labels = _draw_batch(digits, rng)
        loss = cross_entropy(clip_logits(model, images, prompts[step % len(prompts)]), labels)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, _MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
    return model


def _draw_batch(digits: Digits, rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Freshly painted, normalised images and their labels."""
    chosen = rng.choice(len(digits.values), _BATCH_SIZE, replace=False)
    hues = rng.integers(len(HUE_DEGREES), size=_BATCH_SIZE)
    pixels = torch.from_numpy(paint(digits.ink[chosen], hues, rng)).permute(0, 3, 1, 2) / 255
    return (pixels - _PIXEL_MEAN) / _PIXEL_STD, torch.from_numpy(class_labels(hues, digits.values[chosen]))


def clip_logits(model: open_clip.CLIP, images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The model's logits, without running the padding, which a causal tower's features never see."""
    length = int(tokens.argmax(dim=1).max()) + 1  # The end token has the highest id.
    shortened = {
        "positional_embedding": model.positional_embedding[:length],
        "attn_mask": model.attn_mask[:length, :length],
    }
    image_features, text_features, scale = functional_call(model, shortened, (images, tokens[:, :length]))
    return scale * image_features @ text_features.T
