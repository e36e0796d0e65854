"""Many crops of one image at once, on the device.

They are within one grey level of Pillow's bilinear resize, which rounds between its passes, in an order of its choice.
"""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor


class Crops:
    """Making one is the host's small share of the work. A box is left, top, right and bottom."""

    def __init__(
        self, image: Image.Image, boxes: Sequence[Sequence[int]], flips: Sequence[bool], size: tuple[int, int]
    ) -> None:
        self._parts, self.size = (torch.from_numpy(np.array(image)), torch.tensor(boxes), torch.tensor(flips)), size

    def on(self, device: torch.device) -> Tensor:
        """[crops, 3, H, W], in whole numbers from 0 to 255."""
        pixels, boxes, flips = (part.to(device, non_blocking=True) for part in self._parts)
        left, top, right, bottom = boxes.T[..., None, None]
        down = _weights(top, bottom, pixels.shape[0], self.size[0])
        across = _weights(left, right, pixels.shape[1], self.size[1])
        across = torch.where(flips[:, None, None], across.flip(1), across)
        rows = torch.einsum("nhy,yxc->nchx", down, pixels.float())
        return torch.einsum("nchx,nwx->nchw", rows, across).round()


def _weights(first: Tensor, end: Tensor, old: int, new: int) -> Tensor:
    """[crops, new, old]: each old line's share of each new one, under a triangle that widens as the crop shrinks."""
    old_centres, new_centres = (torch.arange(count, device=first.device) + 0.5 for count in (old, new))
    scale = (end - first) / new
    distances = (old_centres - first - scale * new_centres[:, None]).abs() / scale.clamp(min=1)
    weights = (1 - distances).clamp(min=0) * ((first < old_centres) & (old_centres < end))
    return weights / weights.sum(-1, keepdim=True)
