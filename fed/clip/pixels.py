"""Decodes and preprocesses images for the image tower.

An image is decoded once for all its views, and the next batch is prepared while the current one is encoded.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import groupby

import loky
import torch
from PIL import Image
from torch import Tensor

from fed.clip.backbone import Backbone
from fed.clip.crops import Crops
from fed.data.images import Picture
from fed.data.views import Augmentation, View

Encodable = Picture | View

_DECODED_KEPT = 2  # few are needed, since an image's views are consecutive
_MOST_PIXELS_TO_CROP = 4_000_000  # on the device; the crops of a larger image would take gigabytes there
_WORKER_IDLE_SECONDS = 300


class PixelFeed:
    """Turns pictures and views into tensors of preprocessed pixels on the backbone's device.

    Args:
        clip: the backbone.
        workers: the threads, or processes, that decode images.
        preprocess: replaces the backbone's preprocessing, if given.
    """

    def __init__(self, clip: Backbone, workers: int, preprocess: Callable[[Image.Image], Tensor] | None = None) -> None:
        self._clip, self.workers, self.preprocess = clip, max(workers, 1), preprocess or clip.preprocess
        # Faster feeding helps only an accelerator. On a CPU, decoding and the tower compete for the same cores.
        self._has_accelerator = clip.device.type != "cpu"

    def whole(self, images: Sequence[Encodable]) -> Tensor:
        """All the images as one tensor, [N, 3, H, W]."""
        (pixels,) = self.batches(images, len(images))
        return pixels

    def batches(self, images: Sequence[Encodable], size: int) -> Iterator[Tensor]:
        """The images in order, in tensors of [size, 3, H, W]. The last may be smaller."""
        with ThreadPoolExecutor(self.workers) as threads:

            @lru_cache(maxsize=_DECODED_KEPT)
            def decoded(picture: Picture) -> Future[Image.Image]:
                if picture.corruption and self._has_accelerator:  # corruptions hold the GIL, so use processes
                    processes = loky.get_reusable_executor(self.workers, timeout=_WORKER_IDLE_SECONDS)
                    return processes.submit(picture.render)
                return threads.submit(picture.render)

            def begin(first: int) -> list[Future[Tensor | Crops]]:
                # Each image's preprocessing is queued right after its decoding, so that few whole images are held.
                runs = groupby(images[first : first + size], _picture)
                return [threads.submit(self._on_host, decoded(picture), list(run)) for picture, run in runs]

            coming = begin(0)
            for first in range(0, len(images), size):
                parts, coming = coming, begin(first + size)
                yield torch.cat([self._on_device(part.result()) for part in parts])

    def _on_host(self, decoded: Future[Image.Image], images: list[Encodable]) -> Tensor | Crops:
        source, size = decoded.result(), self._clip.image.size
        views = [image for image in images if isinstance(image, View) and image.augmentation == Augmentation()]
        can_crop = len(views) == len(images) and source.width * source.height <= _MOST_PIXELS_TO_CROP
        if can_crop and self._has_accelerator and self.preprocess is self._clip.preprocess:
            boxes, flips = zip(*(view.box_and_flip(*source.size) for view in views), strict=True)
            return Crops(source, boxes, flips, size)
        rendered = [image.of(source, size) if isinstance(image, View) else source for image in images]
        return torch.stack([self.preprocess(image) for image in rendered])

    def _on_device(self, part: Tensor | Crops) -> Tensor:
        device, settings = self._clip.device, self._clip.preprocessing
        if isinstance(part, Tensor):
            return part.to(device, non_blocking=True)
        mean, deviation = (torch.tensor(settings[name]).to(device, non_blocking=True) for name in ("mean", "std"))
        return (part.on(device) / 255 - mean.view(-1, 1, 1)) / deviation.view(-1, 1, 1)


def _picture(image: Encodable) -> Picture:
    return image.picture if isinstance(image, View) else image
