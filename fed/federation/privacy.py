"""Differential privacy for whole clients, against anyone who sees the shared tensors but not the uploads."""

import math
import warnings
from collections.abc import Mapping
from importlib.util import find_spec

import numpy as np
import torch

from fed.federation.messages import Message
from fed.federation.server import FedAvg
from fed.utils.errors import UserError
from fed.utils.tensor_files import Tensors


class NoisyAvg(FedAvg):
    """DP-FedAvg (McMahan et al. 2018). Clients have equal weight, so none can move the sum by more than `clip`.

    Args:
        shared: the initial values of the shared tensors, by name.
        clip: the norm to which each client's update is clipped, over all its tensors together.
        noise: the standard deviation of the noise added to the updates' sum, as a multiple of `clip`.
    """

    def __init__(self, shared: Tensors, clip: float, noise: float) -> None:
        super().__init__(shared)
        self._clip, self._noise = clip, noise
        self._rng = np.random.default_rng()  # from the system's entropy: whoever knew a seed could subtract the noise

    def merge(self, uploads: Mapping[str, Message]) -> None:
        """Move the shared tensors by the noisy mean of the clipped updates."""
        before = self._flat(self.shared)
        total = torch.from_numpy(self._rng.normal(0, self._noise * self._clip, len(before)))
        for client in sorted(uploads):
            update = self._flat(uploads[client].tensors) - before
            total += update / max(1.0, update.norm().item() / self._clip)
        parts = (before + total / len(uploads)).split([tensor.numel() for tensor in self.shared.values()])
        self.shared = {
            name: part.view_as(tensor).to(tensor)
            for (name, tensor), part in zip(self.shared.items(), parts, strict=True)
        }

    def _flat(self, tensors: Tensors) -> torch.Tensor:
        """The shared tensors among these, as one vector of doubles on the CPU."""
        return torch.cat([tensors[name].flatten().to("cpu", torch.float64) for name in self.shared])


def epsilon(noise: float, rounds: int, delta: float) -> float:
    """The privacy loss ε of a training, which is infinite without noise.

    The seed reveals which clients take part in a round, so the bound claims no gain from sampling them.

    Args:
        noise: the noise's standard deviation, as a multiple of the clipping norm.
        rounds: how many noisy means are released.
        delta: the δ at which ε holds.
    """
    if not noise:
        return math.inf
    if not find_spec("opacus"):
        raise UserError("FED.DP_NOISE needs Opacus; install it with: pip install 'fedprompt[privacy]'")
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    for _ in range(rounds):
        accountant.step(noise_multiplier=noise, sample_rate=1.0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # the bound is valid even if its Rényi order is not the best
        return float(accountant.get_epsilon(delta))
