"""Randomness that is a function of what it is for, so that order, workers and restarts cannot change it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def digest(*parts: object) -> str:
    """A stable 128-bit name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def generator(*parts: object) -> np.random.Generator:
    return np.random.default_rng(int(digest(*parts), 16))


@contextmanager
def seeded_torch(*parts: object) -> Iterator[None]:
    """Seed torch's global generators, which layers and dropout draw from, and put them back afterwards."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.manual_seed(int(digest(*parts)[:15], 16))
        yield
