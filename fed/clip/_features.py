"""Image features: each is computed once, and then read from the cache by every method, round and seed."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from pathlib import Path
from typing import Protocol

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fed._progress import progress
from fed.clip._backbone import Backbone
from fed.clip._batch import Batch
from fed.clip._store import Store

log = logging.getLogger(__name__)

_SHARD_ROWS = 512
_SHARE_OF_FREE_DISK = 0.8
_BATCH = {"cpu": 16, "cuda": 256}  # on a CPU, larger batches fall out of its caches and run slower


class Encodable(Protocol):
    @property
    def key(self) -> str:
        """Differs whenever the pixels would."""

    def render(self, size: tuple[int, int]) -> Image.Image:
        """The image, for a backbone that takes this height and width."""


class ImageFeatures:
    def __init__(self, clip: Backbone, cache: Path, workers: int = 1, seed: int = 0) -> None:
        self._clip, self._cache = clip, cache
        self._stores = {part: Store(cache / part / clip._identity) for part in ("features", "blocks", "patches")}
        # Views outnumber all else, and only runs with this seed need their keys in memory.
        self._stores["views"] = Store(cache / "views" / clip._identity / f"seed{seed}")
        self._workers = max(workers, 1)
        self.computed = 0
        self._preprocess_pixels = clip._preprocess

    def with_pixels_by(self, preprocess: Callable[[Image.Image], Tensor]) -> "ImageFeatures":
        """For a trainer with a model of its own, which takes its pixels in its own way. Features stay as they are."""
        other = copy(self)
        other._preprocess_pixels = preprocess
        return other

    def __call__(self, images: Sequence[Encodable], part: str = "features") -> Tensor:
        """Unit features, or the part named, on the backbone's device."""
        if part not in self._stores:
            return _finished(part, torch.cat([one[part] for one in self._encode(images, [part])]))
        keys = [image.key for image in images]
        rows: dict[str, Tensor] = {}
        while wanted := [image for image, key in zip(images, keys, strict=True) if key not in rows]:
            self.prepare(wanted, [part])
            rows |= self._stores[part].get(image.key for image in wanted)  # falls short only after damage
        return _finished(part, torch.stack([rows[key] for key in keys]).to(self._clip.device))

    def batch(self, images: Sequence[Encodable], needs: Collection[str] = (), cached: bool = True) -> Batch:
        """It holds on to the features that it has read. Random augmentations are not `cached`: none comes twice."""
        held: dict[str, Tensor] = {}

        def fetch(part: str, rows: Tensor) -> Tensor:
            if part == "pixels":
                return self._pixels([images[row] for row in rows.tolist()], self._preprocess_pixels)
            if part == "patches" and cached:  # too large to hold on to
                return self([images[row] for row in rows.tolist()], part)
            if part not in held and cached:
                held[part] = self(images, part)
            elif part not in held:
                passes = list(self._encode(images, (part, *needs)))
                held.update({name: _finished(name, torch.cat([one[name] for one in passes])) for name in passes[0]})
            return held[part][rows]

        return Batch(fetch, torch.arange(len(images)))

    def budget_patches(self, images: Sequence[Encodable], allowed_gb: float = -1) -> None:
        """Say what caching these images' patch tokens takes. If that is too much, they bypass the cache."""
        missing = len(self._stores["patches"].missing(image.key for image in images))
        if not missing:
            return
        self._cache.mkdir(parents=True, exist_ok=True)
        needed, free = missing * self._clip.image._patch_bytes / 1e9, shutil.disk_usage(self._cache).free / 1e9
        cost = f"The patch tokens of {missing:,} images take {needed:.3g} GB in {self._cache}, of {free:.3g} GB free"
        if needed > _SHARE_OF_FREE_DISK * free:
            obstacle, cure = "That is too much", "point FEDPROMPT_CACHE at a larger disk"
        elif 0 <= allowed_gb < needed:
            obstacle, cure = f"DATALOADER.PATCH_CACHE_GB allows {allowed_gb:g}", "raise it"
        else:
            log.info(f"{cost}.")
            return
        del self._stores["patches"]
        log.warning(
            f"{cost}. {obstacle}, so they are encoded at every step, which is far slower; to keep them, {cure}."
        )

    def prepare(self, images: Sequence[Encodable], parts: Collection[str] = ("features",)) -> None:
        """Bring these parts of these images into the cache, with one pass of the tower for each image."""
        by_key = {image.key: image for image in images}
        parts = [part for part in parts if part in self._stores]
        stores = [store for part, store in self._stores.items() if part in parts]
        missing = {key for store in stores for key in store.missing(by_key)}
        keys = [key for key in by_key if key in missing]
        if not keys:
            return
        with progress("Encoding images", "image", total=len(keys), delay=1) as bar:
            for first in range(0, len(keys), _SHARD_ROWS):
                planned = keys[first : first + _SHARD_ROWS]
                # A run beside this one may have got there first.
                missing = {key for store in stores for key in store.missing(planned)}
                shard = [key for key in planned if key in missing]
                bar.update(len(planned) - len(shard))
                passes = []
                for one in self._encode([by_key[key] for key in shard], parts):
                    passes.append({part: rows.cpu() for part, rows in one.items()})
                    bar.update(len(one["features"]))
                for part in passes[0] if passes else ():
                    self._stores["views" if "views" in parts else part].put(
                        shard, torch.cat([one[part] for one in passes])
                    )

    def _encode(self, images: Sequence[Encodable], parts: Collection[str]) -> Iterator[dict[str, Tensor]]:
        size = _BATCH[self._clip.device.type]
        for first in range(0, len(images), size):
            pixels = self._pixels(images[first : first + size], self._clip._preprocess)
            self.computed += len(pixels)
            yield self._clip.image._frozen(pixels, parts)

    def _pixels(self, images: Sequence[Encodable], preprocess: Callable[[Image.Image], Tensor]) -> Tensor:
        clip = self._clip
        with ThreadPoolExecutor(self._workers) as pool:
            pixels = pool.map(lambda image: preprocess(image.render(clip.image._size)), images)
            return torch.stack(list(pixels)).to(clip.device)


def _finished(part: str, rows: Tensor) -> Tensor:
    return rows if part == "blocks" else F.normalize(rows.float(), dim=-1)
