"""A protocol makes clients and their test streams from a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from yacs.config import CfgNode

from fed._errors import UserError
from fed._progress import progress
from fed._seeding import digest, generator
from fed.data import _partitions
from fed.data._dataset import DatasetBase, Datum
from fed.data._images import Corruption, Picture
from fed.data._streams import Example, shifted_streams
from fed.federation._trainer import Classes

Streams = dict[str, list[Example]]


@dataclass(frozen=True)
class Federation:
    classes: Classes
    train: dict[str, list[Example]]  # by client
    streams: dict[str, Streams]  # by client
    identity: str  # of the images, labels and class names, wherever they lie


def check_protocol(cfg: CfgNode) -> None:
    """What can be refused before a dataset is even read."""
    if cfg.PROTOCOL != "BRFL":
        return
    if cfg.DATASET.NUM_SHOTS > 0:
        raise UserError(
            "PROTOCOL BRFL pools the training and test images, so it has no few-shot setting; "
            "drop DATASET.NUM_SHOTS, or use PROTOCOL official"
        )
    if cfg.FED.PARTITION not in ("", "dirichlet"):
        raise UserError("PROTOCOL BRFL has its own Dirichlet partition; drop FED.PARTITION, or use PROTOCOL official")
    if cfg.FED.NUM_CLIENTS < 2:
        raise UserError("PROTOCOL BRFL draws OoC from the other clients; set FED.NUM_CLIENTS to 2 or more")


def make_federation(cfg: CfgNode, dataset: Any, centralised: bool) -> Federation:
    """`dataset` is ours or Dassl's. If every method is `centralised`, the official split stays whole."""
    splits = [list(items or ()) for items in (dataset.train_x, dataset.val, dataset.test)]
    template = cfg.DATASET.TEMPLATE or getattr(dataset, "template", DatasetBase.template)
    classes = Classes(_classnames([item for items in splits for item in items], cfg.DATASET.NAME), template)
    if cfg.PROTOCOL == "BRFL":
        # ImageNet's val and test are one list, which must not enter the pool twice.
        pools = [_examples([*splits[0], *(splits[1] if splits[1] != splits[2] else ()), *splits[2]])]
        train, streams = _brfl(cfg, pools[0])
    else:
        pools = [_examples(items) for items in splits]
        train, streams = _official(cfg, pools, 1 if centralised else cfg.FED.NUM_CLIENTS)
    names = [f"{number:0{len(str(len(train) - 1))}}" for number in range(len(train))]
    content = [[(example.picture.identity, example.label) for example in pool] for pool in pools]
    return Federation(
        classes,
        dict(zip(names, train, strict=True)),
        dict(zip(names, streams, strict=True)),
        digest(content, vars(classes)),
    )


def _brfl(cfg: CfgNode, pool: list[Example]) -> tuple[list[list[Example]], list[Streams]]:
    shares = _partitions.brfl(_labels(pool), cfg.FED.NUM_CLIENTS, cfg.FED.ALPHA, generator(cfg.SEED, "partition"))
    held_out = [[pool[at] for at in getattr(share, cfg.TEST.SPLIT)] for share in shares]
    corruption = Corruption(cfg.SEED, cfg.BRFL.SEVERITY, cfg.BRFL.PARAMETER_SET)
    return [[pool[at] for at in share.train] for share in shares], [
        shifted_streams(held_out, client, corruption, generator(cfg.SEED, "streams", client))
        for client in range(len(shares))
    ]


def _official(cfg: CfgNode, pools: list[list[Example]], clients: int) -> tuple[list[list[Example]], list[Streams]]:
    splits = dict(zip(("train", "val", "test"), pools, strict=True))
    for split in ("train", "test", cfg.TEST.SPLIT):
        if not splits[split]:
            raise UserError(f"{cfg.DATASET.NAME} has no {split} images; add some, or use PROTOCOL BRFL")
    labels, rng = [_labels(pool) for pool in pools], generator(cfg.SEED, "partition")
    if cfg.FED.PARTITION == "dirichlet" and clients > 1:
        shares = _partitions.dirichlet(labels, clients, cfg.FED.ALPHA, rng)
    else:
        shares = _partitions.iid(labels, clients, rng)
    scored = [getattr(share, cfg.TEST.SPLIT) for share in shares]
    if not all(map(len, scored)):
        raise UserError(f"some of the {clients} clients get no {cfg.TEST.SPLIT} image; lower FED.NUM_CLIENTS")
    return [[splits["train"][at] for at in share.train] for share in shares], [
        {"accuracy": [splits[cfg.TEST.SPLIT][at] for at in rng.permutation(own)]} for own in scored
    ]


def _examples(items: Sequence[Datum]) -> list[Example]:
    """In order of content, so that no path or listing order reaches a result."""
    examples = [Example(Picture.of(item), item.label) for item in progress("Reading images", "image", items)]
    return sorted(examples, key=lambda example: (example.picture.identity, example.label))


def _labels(examples: Sequence[Example]) -> np.ndarray:
    return np.array([example.label for example in examples], dtype=int)


def _classnames(items: Sequence[Datum], dataset: str) -> tuple[str, ...]:
    names = {item.label: item.classname.replace("_", " ") for item in items}
    if len(names) < 2:
        raise UserError(f"{dataset} has images of {len(names)} classes; it needs two or more")
    for label in range(len(names)):
        if label not in names:
            raise UserError(f"{dataset} has no image with label {label}; number its classes from 0, with no gaps")
        if not names[label].strip():
            raise UserError(f"{dataset} has no name for class {label}; CLIP needs one for every class")
    return tuple(names[label] for label in range(len(names)))
