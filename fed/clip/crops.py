"""Makes many resized crops of one image at once, on the device.

They are within one grey level of Pillow's bilinear resize, which rounds between its horizontal and vertical passes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor


class Crops:
    """Crops that are described on the CPU, which is cheap, and computed later by `on`.

    Args:
        image: in RGB.
        boxes: each crop's left, top, right and bottom.
        flips: whether to mirror each crop.
        size: the height and width to resize them to.
    """

    def __init__(
        self, image: Image.Image, boxes: Sequence[Sequence[int]], flips: Sequence[bool], size: tuple[int, int]
    ) -> None:
        self._parts = torch.from_numpy(np.array(image)), torch.tensor(boxes), torch.tensor(flips)
        self.size = size

    def on(self, device: torch.device) -> Tensor:
        """Compute the crops on the device: floats [crops, 3, H, W], rounded to whole numbers from 0 to 255."""
        pixels, boxes, flips = (part.to(device, non_blocking=True) for part in self._parts)
        left, top, right, bottom = boxes.T[..., None, None]
        down = _weights(top, bottom, pixels.shape[0], self.size[0])
        across = _weights(left, right, pixels.shape[1], self.size[1])
        across = torch.where(flips[:, None, None], across.flip(1), across)
        rows = torch.einsum("nhy,yxc->nchx", down, pixels.float())
        return torch.einsum("nchx,nwx->nchw", rows, across).round()


def _weights(first: Tensor, end: Tensor, old: int, new: int) -> Tensor:
    """Bilinear resampling weights along one axis, [crops, new, old], for crops from pixel `first` up to `end`.

    The triangular filter widens when a crop is scaled down, which is how Pillow anti-aliases.
    """
    old_centres, new_centres = (torch.arange(count, device=first.device) + 0.5 for count in (old, new))
    scale = (end - first) / new
    distances = (old_centres - first - scale * new_centres[:, None]).abs() / scale.clamp(min=1)
    weights = (1 - distances).clamp(min=0) * ((first < old_centres) & (old_centres < end))
    return weights / weights.sum(-1, keepdim=True)
