"""Blend, this project's own adapter. docs/adapters.md derives it, and credits the work that it builds on."""

import torch
from torch import Tensor

from fed import ADAPTER_REGISTRY, Deployed, Option, Stream
from fed.trainers.adapters.priors import CalibratedAdapter, calibrated, class_shares

__all__ = ["Blend"]

_SETTLED, _MOST_ITERATIONS = 1e-6, 1000


@ADAPTER_REGISTRY.register()
class Blend(CalibratedAdapter):
    """For each image, weighs the client's usual data against anything else, with no gradient and no extra view."""

    defaults = {
        "ONLINE": Option(
            False, help="take the images one at a time, with w from the earlier ones alone, and a running margin"
        ),
        "MEMORY": Option(32, at_least=1, help="with `ONLINE`, about how many images w and the running margin remember"),
        "USUAL_PROMPT": Option(
            "local",
            choices=("local", "global"),
            help="the prompt for images of the client's usual kind; global puts q in place of l in step 4",
        ),
        "CAUTION": Option(
            True, help="raise the temperature where the stream's margin is small; False leaves out step 1"
        ),
        "PRIOR_POWER": Option(
            0.5,
            above=0,
            help="the power of π in step 4. It is below 1 since the local prompt has learned a part of π. *Plain* "
            "Blend has 1, and no step 1",
        ),
    }

    def calibrate(self, model: Deployed, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return super().calibrate(model, features, labels) | {"margin": _margins(model, features).mean()}

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, dict[str, float | str]]:
        options, shares = self.options, class_shares(model)
        log_q, log_l = calibrated(model, stream.features, self._caution(model, stream) if options.CAUTION else 1.0)
        q = log_q.exp()
        rho = (len(shares) * q @ shares).double().clamp(min=1e-30).cpu()
        share, r = _running_share(rho, options.MEMORY) if options.ONLINE else _settled_share(rho)
        log_usual = log_l if options.USUAL_PROMPT == "local" else log_q
        if_usual = (log_usual + options.PRIOR_POWER * shares.log()).softmax(1)
        return q.lerp(if_usual, r.to(q)[:, None]), {"unusual_share": 1 - share}

    def _caution(self, model: Deployed, stream: Stream) -> Tensor:
        """A factor on the temperature. Where the top class stands out less than in training, q is overconfident."""
        margins = _margins(model, stream.features)[:, None]
        typical = _running_mean(margins, self.options.MEMORY) if self.options.ONLINE else margins.mean()
        return (model.calibration["margin"] / typical.clamp(min=1e-6)).clamp(min=1)


def _margins(model: Deployed, features: Tensor) -> Tensor:
    logits = model.clip.logits(features, model.global_prompt)
    return logits.amax(1) - logits.mean(1)


def _running_mean(values: Tensor, memory: int) -> Tensor:
    means = [values[0]]
    for seen, value in enumerate(values[1:], 2):
        means.append(means[-1].lerp(value, 1 / min(seen, memory)))
    return torch.stack(means)


def _is_usual(w: Tensor, rho: Tensor) -> Tensor:
    """r(x)."""
    return w * rho / (w * rho + 1 - w)


def _settled_share(rho: Tensor) -> tuple[float, Tensor]:
    """w, by EM over the whole stream, and each image's r."""
    w = rho.new_tensor(0.5)
    for _ in range(_MOST_ITERATIONS):
        w, before = _is_usual(w, rho).mean(), w
        if (w - before).abs() < _SETTLED:
            break
    return w.item(), _is_usual(w, rho)


def _running_share(rho: Tensor, memory: int) -> tuple[float, Tensor]:
    """The same from the earlier images alone, by counts that fade. One image's worth of doubt never does."""
    usual, seen, fading, r = rho.new_zeros(()), 0.0, 1 - 1 / memory, []
    for of_image in rho:
        r.append(_is_usual((usual + 0.5) / (seen + 1), of_image))
        usual, seen = fading * usual + r[-1], fading * seen + 1
    return ((usual + 0.5) / (seen + 1)).item(), torch.stack(r)
