"""Many crops of one image at once, on the device, with the very pixels of Pillow's bilinear resize."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_BITS = 22  # of Pillow's fixed-point weights


class Crops:
    """Making one is the host's small share of the work. A box is left, top, right and bottom."""

    def __init__(
        self, image: Image.Image, boxes: Sequence[Sequence[int]], flips: Sequence[bool], size: tuple[int, int]
    ) -> None:
        left, top, right, bottom = np.array(boxes).T
        self._pixels = torch.from_numpy(np.array(image))
        self._across, self._down = _taps(left, right, size[1]), _taps(top, bottom, size[0])
        flipped = torch.tensor(flips)
        self._across[:, flipped] = self._across[:, flipped].flip(2)

    def on(self, device: torch.device) -> Tensor:
        """[crops, 3, H, W], from 0 to 255."""
        pixels, across, down = (one.to(device, non_blocking=True) for one in (self._pixels, self._across, self._down))
        columns = _resample(pixels.transpose(0, 1).expand(across.shape[1], -1, -1, -1), across)
        return _resample(columns.transpose(1, 2), down).permute(0, 3, 1, 2)


def _taps(first: np.ndarray, end: np.ndarray, size: int) -> Tensor:
    """[2, crops, size, taps]: the lines that make each new line, and their weights, under a triangular filter."""
    length = (end - first)[:, None, None]
    scale = length / size
    radius, centres = np.maximum(scale, 1), (np.arange(size)[:, None] + 0.5) * scale
    lines = np.maximum((centres - radius + 0.5).astype(int), 0) + np.arange(2 * int(np.ceil(radius.max())) + 1)
    weights = np.maximum(1 - np.abs((lines - centres + 0.5) * (1 / radius)), 0) * (lines < length)
    weights = 0.5 + weights / weights.sum(-1, keepdims=True) * 2**_BITS
    return torch.from_numpy(np.stack([first[:, None, None] + np.minimum(lines, length - 1), weights]).astype(np.int32))


def _resample(images: Tensor, taps: Tensor) -> Tensor:
    """Along the second axis of [crops, lines, other lines, 3]."""
    crops, (lines, weights) = torch.arange(len(images), device=images.device)[:, None], taps
    parts = (images[crops, lines[..., tap]] * weights[..., tap, None, None] for tap in range(lines.shape[-1]))
    return (sum(parts, 1 << (_BITS - 1)) >> _BITS).clamp(max=255).to(torch.uint8)
