"""The server's side of a round."""

from collections.abc import Mapping

import torch

from fed.federation.messages import Message
from fed.utils.tensor_files import Tensors


class FedAvg:
    """A method with a server of its own extends this one."""

    def __init__(self, shared: Tensors, by_size: bool = True) -> None:
        self.shared = shared
        self._by_size = by_size

    def send(self, client: str) -> Tensors:
        """What a client starts a round from."""
        return self.shared

    def deploy(self, client: str) -> Tensors:
        """What a client is fine-tuned and tested with."""
        return self.shared

    def state(self) -> Tensors:
        return self.shared

    def restore(self, state: Tensors) -> None:
        self.shared = state

    def merge(self, uploads: Mapping[str, Message]) -> None:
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
