"""Image features: each is computed once, and then read from the cache by every method, round and seed."""

import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from fed.clip.backbone import Backbone
from fed.clip.batch import Batch
from fed.clip.pixels import Encodable, PixelFeed
from fed.clip.store import MemoryStore, RowStore
from fed.utils.progress import progress

log = logging.getLogger(__name__)

SHARD_ROWS = 512
SHARD_SECONDS = 30  # the longest that encoded images wait to be stored, and so the most that a stop can lose
_SHARE_OF_FREE_DISK = 0.8
_SHARE_OF_BUDGET_FOR_PATCHES = 0.5


class ImageFeatures:
    """Encodes images with the frozen image tower, through a cache on disk.

    A part is one of "features", "blocks" and "patches", shaped as in `Batch`, or "views", which are the features of
    augmented views. `computed` counts the images that had to be encoded.

    Args:
        clip: the backbone.
        cache: the cache's root folder. With None, features and block means are kept in memory, and nothing else is.
        workers: the threads that decode images.
        seed: the run's seed, under which its views are stored.
    """

    def __init__(self, clip: Backbone, cache: Path | None, workers: int = 1, seed: int = 0) -> None:
        self._clip, self._cache = clip, cache
        self.stores: dict[str, RowStore | MemoryStore] = {"features": MemoryStore(), "blocks": MemoryStore()}
        if cache:
            backbone = clip.identity + ("" if clip.precision == "fp32" else f"-{clip.precision}")
            self.stores = {part: RowStore(cache / part / backbone) for part in ("features", "blocks", "patches")}
            # Views are by far the most numerous rows. A folder for each seed spares a run from indexing other seeds'.
            self.stores["views"] = RowStore(cache / "views" / backbone / f"seed{seed}")
        self._feed = self.trainers_feed = PixelFeed(clip, workers)
        self.computed = 0
        self._bytes_of_patches = math.inf

    def with_pixels_by(self, preprocess: Callable[[Image.Image], Tensor]) -> "ImageFeatures":
        """A copy whose batches make `pixels` with `preprocess`, for a trainer with its own model. Features stay."""
        other = copy(self)
        other.trainers_feed = PixelFeed(self._clip, self._feed.workers, preprocess)
        return other

    def __call__(self, images: Sequence[Encodable], part: str = "features") -> Tensor:
        """One part of these images, [N, ...], on the backbone's device. What the cache lacks is encoded."""
        if part not in self.stores:
            kind = "features" if part == "views" else part
            return normalised_part(part, torch.cat([encoded[kind] for encoded in self._encode(images, [part])]))
        return normalised_part(part, self._stored(images, part))

    def _stored(self, images: Sequence[Encodable], part: str) -> Tensor:
        keys = [image.key for image in images]
        rows: dict[str, Tensor] = {}
        while wanted := [image for image, key in zip(images, keys, strict=True) if key not in rows]:
            self.prepare(wanted, [part])
            rows |= self.stores[part].get(image.key for image in wanted)  # rows are missing only if a file was damaged
        return torch.stack([rows[key] for key in keys]).to(self._clip.device)

    def batch(self, images: Sequence[Encodable], needs: Collection[str] = (), cached: bool = True) -> Batch:
        """A `Batch` of these images, which keeps each part in memory once read, except pixels and large patch tokens.

        Args:
            images: pictures or views.
            needs: further parts to compute in the same pass of the tower, when not `cached`.
            cached: False to bypass the cache, for random augmentations that never recur.
        """
        held: dict[str, Tensor] = {}

        def fetch(part: str, rows: Tensor) -> Tensor:
            if part == "pixels":
                return self.trainers_feed.whole([images[row] for row in rows.tolist()])
            if part == "patches" and cached:
                room = _SHARE_OF_BUDGET_FOR_PATCHES * self._clip.budget.bytes
                if self._bytes_of_patches > room or part not in self.stores:
                    held.pop(part, None)
                    return self([images[row] for row in rows.tolist()], part)
                if part not in held:
                    held[part] = self._stored(images, part)  # still in half precision
                return normalised_part(part, held[part][rows])
            if part not in held and cached:
                held[part] = self(images, part)
            elif part not in held:
                passes = list(self._encode(images, (part, *needs)))
                held.update(
                    {
                        name: normalised_part(name, torch.cat([encoded[name] for encoded in passes]))
                        for name in passes[0]
                    }
                )
            return held[part][rows]

        return Batch(fetch, torch.arange(len(images), device=self._clip.device))

    def budget_patches(self, images: Sequence[Encodable], allowed_gb: float = -1) -> None:
        """Log the disk space that these images' patch tokens need, and stop caching them if that is too much.

        The limits are the free space and `allowed_gb`, unless that is negative.
        """
        if not (images and self._cache):
            return
        self._bytes_of_patches = len({image.key for image in images}) * self._clip.image.patch_bytes
        missing = len(self.stores["patches"].missing(image.key for image in images))
        if not missing:
            return
        nearest = next(place for place in (self._cache, *self._cache.absolute().parents) if place.exists())
        needed, free = missing * self._clip.image.patch_bytes / 1e9, shutil.disk_usage(nearest).free / 1e9
        cost = f"The patch tokens of {missing:,} images take {needed:.3g} GB in {self._cache}, of {free:.3g} GB free"
        if not os.access(nearest, os.W_OK):
            obstacle, cure = "The cache is read-only", "point FEDPROMPT_CACHE at another folder"
        elif needed > _SHARE_OF_FREE_DISK * free:
            obstacle, cure = "That is too much", "point FEDPROMPT_CACHE at a larger disk"
        elif 0 <= allowed_gb < needed:
            obstacle, cure = f"DATALOADER.PATCH_CACHE_GB allows {allowed_gb:g}", "raise it"
        else:
            log.info(f"{cost}.")
            return
        del self.stores["patches"]
        log.warning(
            f"{cost}. {obstacle}, so they are encoded at every step, which is far slower; to keep them, {cure}."
        )

    def forget(self) -> None:
        """Drop what is kept in memory."""
        self.stores = {part: MemoryStore() if isinstance(of, MemoryStore) else of for part, of in self.stores.items()}

    def prepare(self, images: Sequence[Encodable], parts: Collection[str] = ("features",)) -> None:
        """Bring these parts of these images into the cache, with one pass of the tower for each image."""
        by_key = {image.key: image for image in images}
        parts = [part for part in parts if part in self.stores]
        stores = [store for part, store in self.stores.items() if part in parts]
        missing = {key for store in stores for key in store.missing(by_key)}
        keys = [key for key in by_key if key in missing]
        if not keys:
            return
        at_once = self._clip.image.images_at_once()
        size = max(1, SHARD_ROWS // at_once) * at_once  # whole passes, so that a resumed run has the same batches
        with progress("Encoding images", "image", total=len(keys), delay=1) as bar:
            for first in range(0, len(keys), size):
                planned = [by_key[key] for key in keys[first : first + size]]
                self._clip.budget.retrying(partial(self._store, planned, parts, bar))
                bar.update(first + len(planned) - bar.n)

    def _store(self, planned: Sequence[Encodable], parts: Collection[str], bar: "tqdm[Any]") -> None:
        # Another run that shares the cache may have encoded some of them by now.
        missing = {key for part in parts for key in self.stores[part].missing(image.key for image in planned)}
        images = [image for image in planned if image.key in missing]
        waiting, stored, done, since = list[dict[str, Tensor]](), 0, 0, time.monotonic()
        for encoded in self._encode(images, parts):
            waiting.append(encoded)
            done += len(encoded["features"])
            bar.update(len(encoded["features"]))
            if done == len(images) or time.monotonic() - since >= SHARD_SECONDS:
                keys = [image.key for image in images[stored:done]]
                for part in encoded:
                    rows = torch.cat([one[part] for one in waiting]).cpu()
                    self.stores["views" if "views" in parts else part].put(keys, rows)
                waiting, stored, since = [], done, time.monotonic()

    def _encode(self, images: Sequence[Encodable], parts: Collection[str]) -> Iterator[dict[str, Tensor]]:
        for pixels in self._feed.batches(images, self._clip.image.images_at_once()):
            self.computed += len(pixels)
            yield self._clip.image.encode_frozen(pixels, parts)


def normalised_part(part: str, rows: Tensor) -> Tensor:
    """Rows of a part as trainers read them: in fp32 and of unit length, except block means, which stay as stored."""
    return rows if part == "blocks" else F.normalize(rows.float(), dim=-1)
