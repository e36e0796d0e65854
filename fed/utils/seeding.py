"""Random numbers seeded by their purpose, so that the order of work, threads and restarts cannot change them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fed.utils.hashing import digest


def generator(*parts: object) -> np.random.Generator:
    """A generator seeded by these parts, such as the run's seed, a purpose and a client. Changing one moves results."""
    return np.random.default_rng(int(digest(*parts), 16))


@contextmanager
def seeded_torch(*parts: object) -> Iterator[None]:
    """Seed torch's global generators, which layers and dropout draw from, and put them back afterwards."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.manual_seed(int(digest(*parts)[:15], 16))
        yield
