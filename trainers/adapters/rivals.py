"""Simple rules with Blend's label histogram and temperature. They show how much of its gain those alone give."""

from torch import Tensor

from fed import ADAPTER_REGISTRY, Deployed, Readings, Stream
from fed.trainers.adapters.priors import CalibratedAdapter, calibrated, class_shares

__all__ = ["LocalPrior", "MeanOfPrompts", "PriorEM"]

_SETTLED, _MOST_ITERATIONS = 1e-5, 1000  # EM stops at a change this small, or after this many steps


@ADAPTER_REGISTRY.register()
class LocalPrior(CalibratedAdapter):
    """The local prompt's probabilities times the client's label histogram."""

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        _, log_local = calibrated(model, stream)
        return (log_local + class_shares(model).log()).softmax(1), {}


@ADAPTER_REGISTRY.register()
class MeanOfPrompts(CalibratedAdapter):
    """The mean of the global and the local prompt's probabilities."""

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        log_global, log_local = calibrated(model, stream)
        return (log_global.exp() + log_local.exp()) / 2, {}


@ADAPTER_REGISTRY.register()
class PriorEM(CalibratedAdapter):
    """The global prompt, with the stream's class shares estimated by EM (Saerens et al. 2002)."""

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        log_global, _ = calibrated(model, stream)
        posterior = log_global.exp()
        for _ in range(_MOST_ITERATIONS):
            shares = posterior.mean(0)
            posterior = (log_global + shares.log()).softmax(1)
            if (posterior.mean(0) - shares).abs().max() < _SETTLED:
                break
        return posterior, {}
