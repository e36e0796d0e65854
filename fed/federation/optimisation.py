"""The rate of each round, and a client's optimiser."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn

from fed.utils.tensor_files import Tensors

_LINEAR_WARMUP_START = 1e-5


def rates(
    lr: float, rounds: int, scheduler: str, warmup: int = 0, warmup_lr: float = 1e-5, warmup_type: str = "constant"
) -> list[float]:
    """Dassl's schedule, over rounds: after a warm-up, the cosine starts from its top and keeps its period."""
    first = [warmup_lr] * warmup
    if warmup_type == "linear":
        first = [lr * done / warmup if done else _LINEAR_WARMUP_START for done in range(warmup)]
    factors = [(1 + math.cos(math.pi * done / rounds)) / 2 for done in range(rounds)]
    return [*first, *(lr * factor if scheduler == "cosine" else lr for factor in factors)][:rounds]


@dataclass(frozen=True)
class Optimisation:
    name: str = "sgd"
    momentum: float = 0.9
    weight_decay: float = 5e-4
    batch_size: int = 32
    drop_last: bool = True

    def batches(self, order: torch.Tensor) -> list[torch.Tensor]:
        batches = list(order.split(self.batch_size))
        is_partial = len(batches) > 1 and len(batches[-1]) < self.batch_size
        return batches[:-1] if self.drop_last and is_partial else batches

    @property
    def slots(self) -> int:
        """How many tensors it keeps for each parameter."""
        return 1 if self.name == "sgd" else 2

    def optimiser(
        self, parameters: Mapping[str, torch.Tensor], lr: float, state: Tensors, own_rates: Mapping[str, float] = {}
    ) -> torch.optim.Optimizer:
        """One that carries on from `state`, which is `state_of` an earlier one, or empty.

        Parameters under an attribute in `own_rates` take that rate in place of `lr`.
        """
        groups: dict[float, list[str]] = {}
        for name in parameters:
            groups.setdefault(own_rates.get(name.split(".")[0], lr), []).append(name)
        kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[self.name]
        extra = {"momentum": self.momentum} if self.name == "sgd" else {}
        grouped = [{"params": [parameters[name] for name in names], "lr": rate} for rate, names in groups.items()]
        optimiser = kind(grouped, weight_decay=self.weight_decay, **extra)
        numbers = {name: number for number, name in enumerate(chain(*groups.values()))}
        slots: dict[int, Tensors] = {}
        for key, tensor in state.items():
            name, slot = key.rsplit("/", 1)
            slots.setdefault(numbers[name], {})[slot] = tensor.clone()  # a step that fails must leave `state` whole
        optimiser.load_state_dict({**optimiser.state_dict(), "state": slots})
        return optimiser


def state_of(optimiser: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter]) -> Tensors:
    return {
        f"{name}/{slot}": tensor
        for name, parameter in parameters.items()
        for slot, tensor in optimiser.state[parameter].items()
        if tensor is not None
    }
