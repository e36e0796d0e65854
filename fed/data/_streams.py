"""BRFL's test streams."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fed.data._images import Corruption, Picture


@dataclass(frozen=True)
class Example:
    picture: Picture
    label: int


def shifted_streams(
    held_out: Sequence[Sequence[Example]], client: int, corruption: Corruption, rng: np.random.Generator
) -> dict[str, list[Example]]:
    """One client's Ori, Corr, OoC and Mix, from all clients' held-out images, each in shuffled order."""
    ori = list(held_out[client])
    corr = [replace(example, picture=replace(example.picture, corruption=corruption)) for example in ori]
    others = [example for other, examples in enumerate(held_out) if other != client for example in examples]
    ooc = [others[drawn] for drawn in rng.integers(len(others), size=len(ori))]
    streams = {"ori": ori, "corr": corr, "ooc": ooc, "mix": ori + corr + ooc}
    return {name: [stream[at] for at in rng.permutation(len(stream))] for name, stream in streams.items()}
