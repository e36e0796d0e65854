"""Protocols that deal one dataset's images to clients, who all predict over all its classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from yacs.config import CfgNode

from fed._errors import UserError
from fed._seeding import generator
from fed.data import _partitions
from fed.data._images import Corruption
from fed.data._streams import Example, shifted_streams
from fed.evaluation._federation import ClientData, Federation, classes_of, read_examples, val_is_test


def brfl(cfg: CfgNode, title: str, dataset: Any) -> Federation:
    classes = classes_of(dataset, title, cfg.DATASET.TEMPLATE)
    splits = dataset.train_x, () if val_is_test(dataset) else dataset.val, dataset.test
    pool = read_examples(item for items in splits for item in items or ())
    shares = _partitions.brfl(_labels(pool), cfg.FED.NUM_CLIENTS, cfg.FED.ALPHA, generator(cfg.SEED, "partition"))
    held_out = [[pool[at] for at in getattr(share, cfg.TEST.SPLIT)] for share in shares]
    corruption = Corruption(cfg.SEED, cfg.BRFL.SEVERITY, cfg.BRFL.PARAMETER_SET)
    clients = []
    for number, share in enumerate(shares):
        streams = shifted_streams(held_out, number, corruption, generator(cfg.SEED, "streams", number))
        clients.append(ClientData(title, classes, [pool[at] for at in share.train], streams))
    return Federation.numbering(clients)


def official(cfg: CfgNode, title: str, dataset: Any, count: int) -> Federation:
    classes = classes_of(dataset, title, cfg.DATASET.TEMPLATE)
    items = {"train": dataset.train_x, "val": dataset.val, "test": dataset.test}
    for split in ("train", "test", cfg.TEST.SPLIT):
        if not items[split]:
            raise UserError(f"{title} has no {split} images; add some, or use PROTOCOL BRFL")
    train, test = read_examples(items["train"]), read_examples(items["test"])
    pools = {"train": train, "val": test if val_is_test(dataset) else read_examples(items["val"] or ()), "test": test}
    labels, rng = [_labels(pool) for pool in pools.values()], generator(cfg.SEED, "partition")
    if cfg.FED.PARTITION == "dirichlet" and count > 1:
        shares = _partitions.dirichlet(labels, count, cfg.FED.ALPHA, rng)
    else:
        shares = _partitions.iid(labels, count, rng)
    clients = []
    for share in shares:
        scored = [pools[cfg.TEST.SPLIT][at] for at in rng.permutation(getattr(share, cfg.TEST.SPLIT))]
        if not scored:
            raise UserError(f"some of the {count} clients get no {cfg.TEST.SPLIT} image; lower FED.NUM_CLIENTS")
        clients.append(ClientData(title, classes, [pools["train"][at] for at in share.train], {"accuracy": scored}))
    return Federation.numbering(clients)


def _labels(examples: Sequence[Example]) -> np.ndarray:
    return np.array([example.label for example in examples], dtype=int)
