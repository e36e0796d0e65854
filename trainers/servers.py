"""Server rules, which FED.SERVER chooses for any trainer."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fed import SERVER_REGISTRY, Option, Server, Upload

__all__ = ["FedAdam", "FedAvg", "FedAvgM", "FedMedian"]


@SERVER_REGISTRY.register()
class FedAvg(Server):
    """The weighted mean of the uploads (McMahan et al. 2017)."""


@SERVER_REGISTRY.register()
class FedAvgM(Server):
    """FedAvg with momentum on the server (Hsu et al. 2019)."""

    defaults = {
        "LR": Option(1.0, at_least=0, help="the server's learning rate. With 1 and no momentum, the rule is FedAvg"),
        "MOMENTUM": Option(0.9, at_least=0, at_most=1, help="the share of its last step that the server repeats"),
    }

    def update(self, aggregate: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, old in self.shared.items():
            self.memory[name] = self.options.MOMENTUM * self.memory.get(name, 0) + (aggregate[name] - old)
        return {name: old + self.options.LR * self.memory[name] for name, old in self.shared.items()}


@SERVER_REGISTRY.register()
class FedAdam(Server):
    """Adam on the server, with the clients' mean change in place of a gradient (Reddi et al. 2021).

    The moments are corrected for bias as in Flower; the paper leaves them uncorrected.
    """

    defaults = {
        "LR": Option(
            0.01, at_least=0, help="the server's learning rate, η: about how far a coordinate moves in a round"
        ),
        "BETA1": Option(0.9, at_least=0, at_most=0.9999, help="the decay of the mean change"),
        "BETA2": Option(0.99, at_least=0, at_most=0.9999, help="the decay of the mean squared change"),
        "TAU": Option(1e-3, above=0, help="τ, which is added to the divisor. Changes far below it are not scaled up"),
    }

    def update(self, aggregate: dict[str, Tensor]) -> dict[str, Tensor]:
        options, memory, updated = self.options, self.memory, {}
        # Flower's correction for the moments' start at zero, which counts one step ahead. The paper has none.
        steps = self.round + 1
        lr = options.LR * math.sqrt(1 - options.BETA2**steps) / (1 - options.BETA1**steps)
        for name, old in self.shared.items():
            change = aggregate[name] - old
            m = options.BETA1 * memory.get(f"m/{name}", 0) + (1 - options.BETA1) * change
            v = options.BETA2 * memory.get(f"v/{name}", 0) + (1 - options.BETA2) * change.square()
            memory[f"m/{name}"], memory[f"v/{name}"] = m, v
            updated[name] = old + lr * m / (v.sqrt() + options.TAU)
        return updated


@SERVER_REGISTRY.register()
class FedMedian(Server):
    """The median of each coordinate, whatever the clients' sizes (Yin et al. 2018).

    It reads single uploads, so it is refused with clipping and noise.
    """

    def aggregate(self, uploads: Mapping[str, Upload]) -> dict[str, Tensor]:
        return {name: _median([upload.tensors[name] for upload in uploads.values()]) for name in self.shared}


def _median(tensors: list[Tensor]) -> Tensor:
    """Of an even number it is the mean of the middle two, where torch's own median takes the lower one."""
    ordered = torch.stack(tensors).sort(dim=0).values
    return (ordered[(len(tensors) - 1) // 2] + ordered[len(tensors) // 2]) / 2
