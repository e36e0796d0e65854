"""Image features: each is computed once, and then read from the cache by every method, round and seed."""

import logging
import math
import shutil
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
from fed.clip.store import RowStore
from fed.utils.progress import progress

log = logging.getLogger(__name__)

SHARD_ROWS = 512
_SHARE_OF_FREE_DISK = 0.8
_SHARE_OF_BUDGET_FOR_PATCHES = 0.5


class ImageFeatures:
    """Encodes images with the frozen image tower, through a cache on disk.

    A part is one of "features", "blocks" and "patches", shaped as in `Batch`, or "views", which are the features of
    augmented views. `computed` counts the images that had to be encoded.

    Args:
        clip: the backbone.
        cache: the cache's root folder.
        workers: the threads that decode images.
        seed: the run's seed, under which its views are stored.
    """

    def __init__(self, clip: Backbone, cache: Path, workers: int = 1, seed: int = 0) -> None:
        self._clip, self._cache = clip, cache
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
            return normalised_part(part, torch.cat([encoded[part] for encoded in self._encode(images, [part])]))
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
        if not images:
            return
        self._bytes_of_patches = len({image.key for image in images}) * self._clip.image.patch_bytes
        missing = len(self.stores["patches"].missing(image.key for image in images))
        if not missing:
            return
        self._cache.mkdir(parents=True, exist_ok=True)
        needed, free = missing * self._clip.image.patch_bytes / 1e9, shutil.disk_usage(self._cache).free / 1e9
        cost = f"The patch tokens of {missing:,} images take {needed:.3g} GB in {self._cache}, of {free:.3g} GB free"
        if needed > _SHARE_OF_FREE_DISK * free:
            obstacle, cure = "That is too much", "point FEDPROMPT_CACHE at a larger disk"
        elif 0 <= allowed_gb < needed:
            obstacle, cure = f"DATALOADER.PATCH_CACHE_GB allows {allowed_gb:g}", "raise it"
        else:
            log.info(f"{cost}.")
            return
        self.keep_no_patches()
        log.warning(
            f"{cost}. {obstacle}, so they are encoded at every step, which is far slower; to keep them, {cure}."
        )

    def keep_no_patches(self) -> None:
        """Stop caching patch tokens. They are then encoded whenever they are read."""
        del self.stores["patches"]

    def prepare(self, images: Sequence[Encodable], parts: Collection[str] = ("features",)) -> None:
        """Bring these parts of these images into the cache, with one pass of the tower for each image."""
        by_key = {image.key: image for image in images}
        parts = [part for part in parts if part in self.stores]
        stores = [store for part, store in self.stores.items() if part in parts]
        missing = {key for store in stores for key in store.missing(by_key)}
        keys = [key for key in by_key if key in missing]
        if not keys:
            return
        with progress("Encoding images", "image", total=len(keys), delay=1) as bar:
            for first in range(0, len(keys), SHARD_ROWS):
                planned = keys[first : first + SHARD_ROWS]
                # Another run that shares the cache may have encoded some of them by now.
                missing = {key for store in stores for key in store.missing(planned)}
                shard = [key for key in planned if key in missing]
                passes = self._clip.budget.retrying(partial(self._passes, [by_key[key] for key in shard], parts, bar))
                for part in passes[0] if passes else ():
                    rows = torch.cat([encoded[part] for encoded in passes]).cpu()
                    self.stores["views" if "views" in parts else part].put(shard, rows)
                bar.update(first + len(planned) - bar.n)

    def _passes(self, images: Sequence[Encodable], parts: Collection[str], bar: "tqdm[Any]") -> list[dict[str, Tensor]]:
        passes = []
        for encoded in self._encode(images, parts):
            passes.append(encoded)
            bar.update(len(encoded["features"]))
        return passes

    def _encode(self, images: Sequence[Encodable], parts: Collection[str]) -> Iterator[dict[str, Tensor]]:
        for pixels in self._feed.batches(images, self._clip.image.images_at_once()):
            self.computed += len(pixels)
            yield self._clip.image.encode_frozen(pixels, parts)


def normalised_part(part: str, rows: Tensor) -> Tensor:
    """Rows of a part as trainers read them: in fp32 and of unit length, except block means, which stay as stored."""
    return rows if part == "blocks" else F.normalize(rows.float(), dim=-1)
