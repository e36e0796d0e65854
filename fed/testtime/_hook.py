"""Runs an adapter over a client's stream."""

from dataclasses import dataclass

import torch
from torch import Tensor
from yacs.config import CfgNode

from fed._errors import UserError
from fed._seeding import seeded_torch
from fed.clip._backbone import Backbone
from fed.clip._text import Prompt
from fed.testtime._adapter import Adapter, Deployed, Readings, Stream

_NEUTRAL_WORDS = "a photo of a "


@dataclass(frozen=True)
class Hook:
    adapter: type[Adapter]
    options: CfgNode

    def run(self, model: Deployed, stream: Stream, *occasion: object) -> tuple[Tensor, Readings]:
        with torch.no_grad(), seeded_torch("adapter", *occasion):
            probabilities, readings = self.adapter(self.options).predict(model, stream)
        name, shape = self.adapter.__name__, (len(stream), len(model.global_prompt.texts))
        if probabilities.shape != shape:
            raise ValueError(f"{name}.predict must return probabilities of shape {shape}, not {probabilities.shape}")
        if not probabilities.isfinite().all():
            raise UserError(f"{name} gave NaN probabilities; lower its rates, under {self.adapter._node()}")
        return probabilities, {
            key: value if isinstance(value, str) else float(value) for key, value in readings.items()
        }


def clip_prompt(clip: Backbone, template: str, classnames: tuple[str, ...]) -> Prompt:
    """The template as a prompt that can be tuned, which needs some words before the class name."""
    prompt = clip.text.from_template(template, classnames)
    return prompt if len(prompt.context) else clip.text.from_template(_NEUTRAL_WORDS + template, classnames)
