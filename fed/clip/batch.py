"""Images as a trainer reads them."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor


class Batch:
    """Each part is fetched when it is first read. Naming it in a trainer's `needs` gets it ready beforehand."""

    def __init__(self, fetch: Callable[[str, Tensor], Tensor], rows: Tensor) -> None:
        self._fetch, self._rows = fetch, rows

    @classmethod
    def of(cls, **parts: Tensor) -> "Batch":
        """From tensors at hand, as in `Batch.of(features=x)`."""
        first = next(iter(parts.values()))
        return cls(lambda part, rows: parts[part][rows], torch.arange(len(first), device=first.device))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Tensor | slice) -> "Batch":
        return Batch(self._fetch, self._rows[rows])

    @cached_property
    def features(self) -> Tensor:
        """[N, E], of unit length."""
        return self._fetch("features", self._rows)

    @cached_property
    def blocks(self) -> Tensor:
        """[N, sum(clip.image.block_widths)]: every block's mean over the patches, end to end."""
        return self._fetch("blocks", self._rows)

    @cached_property
    def patches(self) -> Tensor:
        """[N, P, E], of unit length: the last block's patch tokens, projected as the final feature is."""
        return self._fetch("patches", self._rows)

    @cached_property
    def pixels(self) -> Tensor:
        """[N, 3, H, W], preprocessed for the backbone."""
        return self._fetch("pixels", self._rows)
