"""The unlabelled images that an adapter classifies. In shapes, N counts images, and E is the width of a feature."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fed.clip.batch import Batch
from fed.clip.features import ImageFeatures
from fed.data.images import Picture
from fed.data.views import View
from fed.utils.tensor_files import Tensors


class Stream:
    """A client's unlabelled images, in the order of their arrival.

    The engine makes streams. An adapter uses `len(stream)`, `features`, `batch`, `views` and `once_per_image`.

    Args:
        pictures: the N images.
        encode: gives the features of images, through the cache.
        seed: the seed of the random views.
        views: how many views each image has, itself included.
        known: where `once_per_image` keeps its results, shared by the streams of one client.
    """

    def __init__(
        self, pictures: Sequence[Picture], encode: ImageFeatures, seed: int, views: int, known: Tensors | None = None
    ) -> None:
        self.pictures, self.encode, self._seed, self._views = pictures, encode, seed, views
        self._known = known

    def __len__(self) -> int:
        return len(self.pictures)

    @cached_property
    def features(self) -> Tensor:
        """The images' features, [N, E], of unit length."""
        return self.batch.features

    @cached_property
    def batch(self) -> Batch:
        """The images as a trainer reads them, which also gives their block means, patch tokens and pixels."""
        return self.encode.batch(self.pictures)

    def views(self, indices: Tensor) -> Tensor:
        """The unit features of the views of the images at these indices: [B] → [B, TTA.VIEWS, E].

        An image's first view is the image itself, and the others are random crops with random flips.
        """
        originals = self.features[indices, None]
        numbers = range(1, self._views)
        wanted = [View(self.pictures[index], self._seed, number) for index in indices.tolist() for number in numbers]
        crops = self.encode(wanted, "views") if wanted else originals[:0]
        return torch.cat([originals, crops.view(len(indices), len(numbers), originals.shape[-1])], dim=1)

    def once_per_image(self, work: str, indices: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `compute(indices)`, but compute only the rows that no earlier stream of this client has.

        The Mix stream repeats the images of a client's other streams, so this saves half of such work.

        Args:
            work: a name for the computation. A row may depend only on its image and on this name.
            indices: [B], positions in this stream.
            compute: given some of the indices, returns one row for each.
        """
        known = {} if self._known is None else self._known
        keys = [f"{work} {self.pictures[index].key}" for index in indices.tolist()]
        missing = {key: index for key, index in zip(keys, indices.tolist(), strict=True) if key not in known}
        if missing:
            rows = compute(indices.new_tensor(list(missing.values())))
            known.update(zip(missing, rows, strict=True))
        return torch.stack([known[key] for key in keys])
