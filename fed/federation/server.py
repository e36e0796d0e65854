"""What a server defines: how it merges a round's uploads, and what it sends to each client."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from yacs.config import CfgNode

from fed.clip.devices import in_double
from fed.settings.options import HasOptions
from fed.utils.seeding import generator
from fed.utils.tensor_files import Tensors


class Upload(NamedTuple):
    """What one client sent in a round.

    Attributes:
        tensors: its shared parameters after training, by name.
        weight: its number of training images, or 1 if FED.WEIGHTS is equal.
    """

    tensors: Tensors
    weight: float


class Server(HasOptions):
    """The server's side of a round. As it stands it is FedAvg, and a subclass overrides what differs.

    A round calls `send` for each client that takes part, then `receive`, `aggregate` and `update`. A trainer returns
    its own from `Trainer.server`. One in `SERVER_REGISTRY` is a rule that FED.SERVER can choose for any trainer
    that takes gradient steps.

    A rule and a trainer's own server work together: the rule's `update` comes first, and its result is the other's
    aggregate. Only one of the two may define `send`, `aggregate` or `deploy`. Noise takes the place of `aggregate`, so
    a server that defines that or `receive` is then refused.

    Attributes:
        shared: the current shared parameters, by name. After the last round they make the global model.
        memory: tensors by any name, for whatever must last. Checkpoints hold this and `shared`, and nothing else.
        options: the values of its config keys. A trainer's own server gets the trainer's.
        round: the current round, from 1.
        rounds: the number of rounds in all.
        seed: the run's seed.
    """

    config_section = "SERVER"

    shared: Tensors
    memory: Tensors
    options: CfgNode
    round: int
    rounds: int
    seed: int

    def send(self, client: str) -> Tensors:
        """The tensors that this client starts a round from: all shared ones, and any of its personal ones."""
        return self.shared

    def receive(self, uploads: Mapping[str, Upload]) -> None:
        """Look at the round's uploads, by client name, and keep in `memory` what will be needed."""

    def aggregate(self, uploads: Mapping[str, Upload]) -> Tensors:
        """Reduce the round's uploads to one value for each shared tensor. By default, their weighted mean."""
        weights, means = sum(upload.weight for upload in uploads.values()), {}
        for name, tensor in self.shared.items():
            total = torch.zeros_like(in_double(tensor))
            for upload in uploads.values():
                total.add_(in_double(upload.tensors[name]).to(total.device), alpha=upload.weight)
            means[name] = (total / weights).to(tensor.dtype).to(tensor.device)
        return means

    def update(self, aggregate: Tensors) -> Tensors:
        """The new shared tensors, from the round's aggregate. `self.shared` still holds the old ones."""
        return aggregate

    def deploy(self, client: str) -> Tensors:
        """Like `send`, for the model that this client is validated, fine-tuned and tested with."""
        return self.shared

    def generator(self, *purpose: str | int) -> np.random.Generator:
        """Random numbers that depend only on the seed and on `purpose`, so that a resumed run draws the same."""
        return generator(self.seed, *purpose)
