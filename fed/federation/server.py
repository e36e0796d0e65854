"""The server's side of a round."""

from collections.abc import Mapping

import torch

from fed.federation.messages import Message
from fed.utils.tensor_files import Tensors


class FedAvg:
    """The server that averages the clients' uploads. A method with a server of its own extends this class.

    Args:
        shared: the initial values of the shared tensors, by name.
        by_size: whether to weigh each upload by its client's number of training images, or all equally.
    """

    def __init__(self, shared: Tensors, by_size: bool = True) -> None:
        self.shared = shared
        self._by_size = by_size

    def send(self, client: str) -> Tensors:
        """The tensors that this client starts a round from."""
        return self.shared

    def deploy(self, client: str) -> Tensors:
        """The tensors that this client is fine-tuned and tested with, after the last round."""
        return self.shared

    def state(self) -> Tensors:
        """All that a checkpoint must hold for `restore` to carry on from here."""
        return self.shared

    def restore(self, state: Tensors) -> None:
        """Carry on from what `state` returned."""
        self.shared = state

    def merge(self, uploads: Mapping[str, Message]) -> None:
        """Replace the shared tensors by the weighted mean of a round's uploads, which are keyed by client name."""
        # In name order, so that the sum's rounding does not depend on who answered first.
        ordered = [uploads[client] for client in sorted(uploads)]
        weights = [upload.values["examples"] if self._by_size else 1 for upload in ordered]
        merged = {}
        for name, tensor in self.shared.items():
            total = torch.zeros_like(tensor, dtype=torch.float64)
            for upload, weight in zip(ordered, weights, strict=True):
                total.add_(upload.tensors[name].to(total), alpha=weight)
            merged[name] = (total / sum(weights)).to(tensor.dtype)
        self.shared = merged
