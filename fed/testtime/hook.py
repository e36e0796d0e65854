"""Calls an adapter's hooks, and checks what they return."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from fed.clip.batch import Batch
from fed.federation.checks import checked_tensor, checked_tensors, described, overrides
from fed.testtime.adapter import Adapter, Readings
from fed.testtime.deployed import NEEDS, Deployed, LacksError
from fed.testtime.stream import Stream
from fed.utils.errors import UserError, unknown
from fed.utils.seeding import generator, seeded_torch
from fed.utils.tensor_files import Tensors

_SUM_TOLERANCE = 0.02  # for probabilities in half precision
_CURES = {
    "global": "use a federated trainer that keeps nothing personal, or one that defines make_global",
    "class_features": "use a trainer that has a prompt, or an adapter that needs only logits, such as Blend",
    "prompt": "use a trainer that has one, or an adapter that needs only logits, such as Blend",
}


class UnfitError(UserError):
    """The adapter cannot follow this trainer."""


@dataclass(frozen=True)
class Hook:
    """An adapter class with its settings. Each call makes a new adapter, with torch seeded and gradients off.

    The `occasion` of a call is whatever its random seed is made from, such as the run's seed and the client's name.

    Args:
        adapter: the class.
        options: the values of its config keys.
    """

    adapter: type[Adapter]
    options: CfgNode

    def __post_init__(self) -> None:
        if not overrides(self.adapter, Adapter, "predict"):
            raise UserError(f"{self.name} has no predict; define it")
        if self.shares != overrides(self.adapter, Adapter, "combine"):
            raise UserError(f"{self.name} defines only one of share and combine; define both")

    @property
    def name(self) -> str:
        return self.adapter.__name__

    @property
    def calibrates(self) -> bool:
        """True if the adapter needs to see the client's training images first."""
        return overrides(self.adapter, Adapter, "calibrate")

    @property
    def shares(self) -> bool:
        """True if clients exchange something before they predict."""
        return overrides(self.adapter, Adapter, "share")

    @property
    def needs(self) -> Collection[str] | None:
        """What the adapter asks of a trainer under these settings, or None if it does not say."""
        needs = self.adapter(self.options).needs
        needs = [needs] if isinstance(needs, str) else needs
        for need in set(needs or ()) - NEEDS.keys():
            raise unknown(f"item of {self.name}.needs,", str(need), NEEDS)
        return needs

    def require(self, trainer: str, lacking: Collection[str]) -> None:
        """Refuse a trainer that is `lacking` something that the adapter says it needs."""
        for need in sorted(set(self.needs or ()) & set(lacking)):
            raise self._lacks_error(trainer, need)

    def why_idle(self, model: Deployed, images: int) -> str:
        return self.adapter(self.options).why_idle(model, images)

    def calibration(self, model: Deployed, images: Batch, labels: Tensor, *occasion: object) -> Tensors:
        """What the adapter keeps from the training `images` and their `labels`, [N]."""
        model = replace(model, training_images=images)
        kept = self._call("calibrate", ("calibration", *occasion), model, images.features, labels)
        return checked_tensors(kept, f"{self.name}.calibrate")

    def share(self, model: Deployed, stream: Stream, *occasion: object) -> Tensors:
        """What the client uploads about this stream."""
        shared = self._call("share", ("share", *occasion), replace(model), stream)
        return checked_tensors(shared, f"{self.name}.share")

    def combine(self, shares: Mapping[str, Tensors], *occasion: object) -> dict[str, Tensors]:
        """What each client gets back, by its name, from the clients' `shares` of one stream."""
        order = generator("sharing order", *occasion).permutation(sorted(shares)).tolist()
        received = {}
        for client in order:
            copies = {name: {key: tensor.clone() for key, tensor in shares[name].items()} for name in order}
            found = self._call("combine", ("combine", *occasion, client), client, copies)
            received[client] = checked_tensors(found, f"{self.name}.combine")
        return received

    def run(self, model: Deployed, stream: Stream, *occasion: object) -> tuple[Tensor, Readings]:
        """The stream's class probabilities, [N, C], and the adapter's readings."""
        model, hook = replace(model), f"{self.name}.predict"  # a copy, which has read and scored nothing yet
        found = self._call("predict", ("adapter", *occasion), model, stream)
        if not (isinstance(found, tuple | list) and len(found) == 2 and isinstance(found[1], Mapping)):
            raise UserError(f"{hook} returned {described(found)}; it must return probabilities and a dict of readings")
        shape = len(stream), len(model.classes.names)
        probabilities = checked_tensor(found[0], hook, shape, "a probability for each image and class").detach()
        if not probabilities.isfinite().all():
            raise UserError(f"{hook} gave NaN probabilities; lower its rates, under {self.adapter.config_node()}")
        if probabilities.min() < -_SUM_TOLERANCE or (probabilities.sum(1) - 1).abs().max() > _SUM_TOLERANCE:
            raise UserError(f"{hook} returned scores that are no probabilities; pass logits through softmax(1)")
        if model.missed_own_logits(stream):
            raise UnfitError(
                f"{hook} scores by a prompt alone, but {model.trainer} has logits of its own; "
                "call model.logits(stream), or add model.offset(stream) to the prompt's logits"
            )
        return probabilities, {str(name): _for_json(value, name, hook) for name, value in found[1].items()}

    def _call(self, hook: str, seed: tuple[object, ...], first: Any, *arguments: object) -> Any:
        try:
            with torch.no_grad(), seeded_torch(*seed):
                return getattr(self.adapter(self.options), hook)(first, *arguments)
        except LacksError as error:
            raise self._lacks_error(first.trainer, error.need) from error

    def _lacks_error(self, trainer: str, need: str) -> UserError:
        return UnfitError(f"{self.name} needs {NEEDS[need]}, which {trainer} does not have; {_CURES[need]}")


def _for_json(reading: Any, name: object, hook: str) -> float | str | None:
    """A number that is not finite is stored as missing."""
    if reading is None or isinstance(reading, str):
        return reading
    try:
        number = float(reading)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{hook} returned {described(reading)} as the reading {name}; give a number or text") from error
    return number if math.isfinite(number) else None
