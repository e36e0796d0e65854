"""Runs an adapter over a client's stream."""

from dataclasses import dataclass

import torch
from torch import Tensor
from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.clip.cohorts import Routine, alone
from fed.clip.text import Prompt
from fed.testtime.adapter import Adapter, Deployed, Readings, SteppingAdapter, Stream
from fed.utils.errors import UserError
from fed.utils.seeding import seeded_torch
from fed.utils.tensor_files import Tensors

_NEUTRAL_WORDS = "a photo of a "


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

    @property
    def pauses(self) -> bool:
        """True if the adapter runs as a routine, and so can share calls of the text tower with other clients."""
        return self.adapter.predict is SteppingAdapter.predict

    @property
    def calibrates(self) -> bool:
        """True if the adapter needs to see the client's training images first."""
        return self.adapter.calibrate is not Adapter.calibrate

    def calibration(self, model: Deployed, features: Tensor, labels: Tensor, *occasion: object) -> Tensors:
        """What the adapter keeps from the training images' `features`, [N, E], and `labels`, [N]."""
        with torch.no_grad(), seeded_torch("calibration", *occasion):
            return self.adapter(self.options).calibrate(model, features, labels)

    def run(self, model: Deployed, stream: Stream, *occasion: object) -> tuple[Tensor, Readings]:
        """The stream's class probabilities, [N, C], and the adapter's readings."""
        return alone(model.clip.text, self.running(model, stream, *occasion))

    def running(self, model: Deployed, stream: Stream, *occasion: object) -> Routine[tuple[Tensor, Readings]]:
        """Like `run`, but as a routine, which the back end can run together with other clients'."""
        with torch.no_grad(), seeded_torch("adapter", *occasion):
            adapter = self.adapter(self.options)
            if isinstance(adapter, SteppingAdapter) and self.pauses:
                probabilities, readings = yield from adapter.predict_in_steps(model, stream)
            else:
                probabilities, readings = adapter.predict(model, stream)
        name, shape = self.adapter.__name__, (len(stream), len(model.global_prompt.texts))
        if probabilities.shape != shape:
            raise ValueError(f"{name}.predict must return probabilities of shape {shape}, not {probabilities.shape}")
        if not probabilities.isfinite().all():
            raise UserError(f"{name} gave NaN probabilities; lower its rates, under {self.adapter.config_node()}")
        for_json = {key: value if isinstance(value, str) else float(value) for key, value in readings.items()}
        return probabilities, for_json


def clip_prompt(clip: Backbone, template: str, classnames: tuple[str, ...]) -> Prompt:
    """The template as a prompt that can be tuned, whose context is the words before the class name.

    A template that starts with the class name gets "a photo of a" in front, so that there is a context to tune.
    """
    prompt = clip.text.from_template(template, classnames)
    return prompt if len(prompt.context) else clip.text.from_template(_NEUTRAL_WORDS + template, classnames)
