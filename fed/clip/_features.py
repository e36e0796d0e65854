"""Image features: each is computed once, and then read from the cache by every method, round and seed."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fed._progress import progress
from fed.clip._backbone import Backbone
from fed.clip._store import Store

_SHARD_ROWS = 512
_BATCH = {"cpu": 16, "cuda": 256}  # on a CPU, larger batches fall out of its caches and run slower


class Encodable(Protocol):
    @property
    def key(self) -> str:
        """Differs whenever the pixels would."""

    def render(self, size: tuple[int, int]) -> Image.Image:
        """The image, for a backbone that takes this height and width."""


class ImageFeatures:
    def __init__(self, clip: Backbone, cache: Path, workers: int = 1) -> None:
        self._clip = clip
        self._store = Store(cache / "features" / clip._identity)
        self._workers = max(workers, 1)
        self.computed = 0

    def __call__(self, images: Sequence[Encodable]) -> Tensor:
        """Unit features, [N, E], on the backbone's device."""
        keys = [image.key for image in images]
        rows: dict[str, Tensor] = {}
        while wanted := [image for image, key in zip(images, keys, strict=True) if key not in rows]:
            self.prepare(wanted)
            rows |= self._store.get(image.key for image in wanted)  # falls short only after damage
        return F.normalize(torch.stack([rows[key] for key in keys]).to(self._clip.device), dim=-1)

    def prepare(self, images: Sequence[Encodable]) -> None:
        """Bring these images into the cache."""
        by_key = {image.key: image for image in images}
        missing = self._store.missing(by_key)
        keys = [key for key in by_key if key in missing]
        if not keys:
            return
        with progress("Encoding images", "image", total=len(keys)) as bar:
            for first in range(0, len(keys), _SHARD_ROWS):
                planned = keys[first : first + _SHARD_ROWS]
                missing = self._store.missing(planned)  # a run beside this one may have got there first
                shard = [key for key in planned if key in missing]
                bar.update(len(planned) - len(shard))
                rows = []
                for batch in self._encode([by_key[key] for key in shard]):
                    rows.append(batch.cpu())
                    bar.update(len(batch))
                if rows:
                    self._store.put(shard, torch.cat(rows))

    def uncached(self, images: Sequence[Encodable]) -> Tensor:
        """For random augmentations, which no later run would ask for."""
        return F.normalize(torch.cat(list(self._encode(images))), dim=-1)

    def _encode(self, images: Sequence[Encodable]) -> Iterator[Tensor]:
        clip, size = self._clip, self._clip._preprocessing["size"]
        size = (size, size) if isinstance(size, int) else tuple(size)
        batch = _BATCH[clip.device.type]
        with ThreadPoolExecutor(self._workers) as pool:
            for first in range(0, len(images), batch):
                pixels = pool.map(lambda image: clip._preprocess(image.render(size)), images[first : first + batch])
                with torch.no_grad():
                    features = clip._model.encode_image(torch.stack(list(pixels)).to(clip.device))
                self.computed += len(features)
                yield features
