"""Blend, this project's own adapter. docs/adapters.md derives it, and credits the work that it builds on."""

import torch
from torch import Tensor

from fed import ADAPTER_REGISTRY, Deployed, Option, Stream

from ._priors import CalibratedAdapter, calibrated, class_shares

__all__ = ["Blend"]

_SETTLED, _MOST_ITERATIONS = 1e-6, 1000


@ADAPTER_REGISTRY.register()
class Blend(CalibratedAdapter):
    """For each image, weighs the client's usual data against anything else, with no gradient and no extra view."""

    defaults = {
        "ONLINE": False,
        "MEMORY": Option(32, at_least=1),  # images, for the running share
        "USUAL_PROMPT": Option("local", choices=("local", "global")),
    }

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, dict[str, float | str]]:
        options, shares = self.options, class_shares(model)
        log_q, log_l = calibrated(model, stream.features)
        q = log_q.exp()
        rho = (len(shares) * q @ shares).double().clamp(min=1e-30).cpu()
        share, r = _running_share(rho, options.MEMORY) if options.ONLINE else _settled_share(rho)
        if_usual = ((log_l if options.USUAL_PROMPT == "local" else log_q) + shares.log()).softmax(1)
        return q.lerp(if_usual, r.to(q)[:, None]), {"unusual_share": 1 - share}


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
