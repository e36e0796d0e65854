"""The test streams of the BRFL benchmark.

Ori is a client's own held-out images, Corr is Ori corrupted, OoC (out of client) is drawn from the other clients'
held-out images, and Mix combines them. Below, `held_out` has one list for each client, and `client` indexes it.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from fed.data.images import Corruption, Picture

_USUAL_SHARES = 0, 25, 50, 75, 100


@dataclass(frozen=True)
class Example:
    """An image with its label and the number of its site."""

    picture: Picture
    label: int
    domain: int = 0


Streams = dict[str, list[Example]]


def shifted_streams(
    held_out: Sequence[Sequence[Example]], client: int, corruption: Corruption, rng: np.random.Generator
) -> Streams:
    """A client's Ori, Corr, OoC and Mix streams, each shuffled."""
    ori = list(held_out[client])
    corr = [Example(example.picture.corrupted(corruption), example.label, example.domain) for example in ori]
    ooc = _out_of_client(held_out, client, rng)
    return _shuffled({"ori": ori, "corr": corr, "ooc": ooc, "mix": ori + corr + ooc}, rng)


def mixed_streams(held_out: Sequence[Sequence[Example]], client: int, rng: np.random.Generator) -> Streams:
    """Five streams as long as Ori that mix Ori and OoC in set proportions, and one that is Ori followed by OoC."""
    pure = _shuffled({"ori": list(held_out[client]), "ooc": _out_of_client(held_out, client, rng)}, rng)
    ori, ooc = pure.values()
    usual = {f"{share}% usual": round(share * len(ori) / 100) for share in _USUAL_SHARES}
    return _shuffled({name: ori[:count] + ooc[count:] for name, count in usual.items()}, rng) | {"switch": ori + ooc}


def natural_streams(
    held_out: Sequence[Sequence[Example]], client: int, shifted: Mapping[str, list[Example]], rng: np.random.Generator
) -> Streams:
    """A client's streams under natural shift, each shuffled.

    `shifted` is the client's share of each shifted test set. These streams replace Corr, and Mix leaves OoC out.
    """
    own = {"ori": list(held_out[client]), **shifted}
    mix = _drawn([example for stream in own.values() for example in stream], len(own["ori"]), rng)
    return _shuffled(own | {"ooc": _out_of_client(held_out, client, rng), "mix": mix}, rng)


def deal_like(
    shifted: Sequence[Example], held_out: Sequence[Sequence[Example]], rng: np.random.Generator
) -> list[list[Example]]:
    """Divide the `shifted` images among the clients, following each client's label distribution.

    A client's share of a class is its share of that class's held-out images, rounded down.
    """
    by_class = defaultdict(list)
    for at in rng.permutation(len(shifted)):
        by_class[shifted[at].label].append(shifted[at])
    counts = [Counter(example.label for example in examples) for examples in held_out]
    shares: list[list[Example]] = [[] for _ in held_out]
    for label, total in sum(counts, Counter[int]()).items():
        left = iter(by_class[label])
        for share, count in zip(shares, counts, strict=True):
            share += islice(left, count[label] * len(by_class[label]) // total)
    return shares


def _out_of_client(held_out: Sequence[Sequence[Example]], client: int, rng: np.random.Generator) -> list[Example]:
    others = list(chain(*held_out[:client], *held_out[client + 1 :]))
    return _drawn(others, len(held_out[client]), rng)


def _drawn(examples: Sequence[Example], count: int, rng: np.random.Generator) -> list[Example]:
    """A sample with replacement."""
    return [examples[at] for at in rng.integers(len(examples), size=count)]


def _shuffled(streams: Streams, rng: np.random.Generator) -> Streams:
    return {name: [stream[at] for at in rng.permutation(len(stream))] for name, stream in streams.items()}
