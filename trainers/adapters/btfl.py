"""The rule of BTFL (Zhou et al. 2025, arXiv 2503.06633), on the global and the local prompt.

BTFL judges an image by how often each feature is on at this client and at the others, for which clients upload
statistics of their features. Here the two likelihoods come from the label histogram, as Blend's do.
"""

import math

import torch
from torch import Tensor

from fed import ADAPTER_REGISTRY, Deployed, Option, Stream
from fed.trainers.adapters.priors import CalibratedAdapter, calibrated, class_shares
from fed.trainers.adapters.tuning import entropy

__all__ = ["BTFL"]

_TINY = 1e-12


@ADAPTER_REGISTRY.register()
class BTFL(CalibratedAdapter):
    """Image by image, mixes the two prompts by a Beta belief in the share of other clients' images."""

    defaults = {
        "BOUND": Option(
            4.0,
            at_least=0,
            help="limits one image's evidence: its likelihood ratio stays within a factor of 1 plus this",
        ),
        "MEMORY": Option(
            300, at_least=10, help="when the belief's counts add up to more than this, they shrink to a tenth"
        ),
    }

    def calibrate(self, model: Deployed, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        kept = super().calibrate(model, features, labels)
        logits = [model.clip.logits(features, prompt) for prompt in (model.global_prompt, model.local_prompt)]
        return kept | {"entropies": entropy(torch.stack(logits) / kept["temperature"]).mean(1)}

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, dict[str, float | str]]:
        log_q, log_l = calibrated(model, stream.features)
        h_q, h_l = entropy(log_q), entropy(log_l)
        usual_h_q, usual_h_l = model.calibration["entropies"].clamp(min=_TINY)
        here, elsewhere = (log_q.exp() @ class_shares(model)).clamp(min=_TINY).log(), -math.log(log_q.shape[1])

        # A prompt that is less sure than usual discounts its own side's likelihood.
        log_ratio = here * (h_l / usual_h_l - 1).clamp(max=50).exp() - elsewhere * (h_q / -elsewhere - 1).exp()
        ratio = (1 + self.options.BOUND * log_ratio.abs().expm1().tanh()) ** log_ratio.sign()
        is_foreign = (here < elsewhere) & (h_q < usual_h_q) & (h_l > usual_h_l)
        is_own = (here > elsewhere) & (h_q > usual_h_q) & (h_l < usual_h_l)

        alpha, beta = ratio.new_tensor(self._beliefs(is_foreign.tolist(), is_own.tolist())).T[..., None]
        shares = torch.linspace(0.005, 0.995, 100).to(ratio)
        belief = ((alpha - 1) * shares.log() + (beta - 1) * (1 - shares).log()).softmax(1)
        weight = (belief * shares / (shares + (1 - shares) * ratio[:, None])).sum(1, keepdim=True)
        return log_l.lerp(log_q, weight).softmax(1), {"global_weight": weight.mean().item()}

    def _beliefs(self, is_foreign: list[bool], is_own: list[bool]) -> list[tuple[float, float]]:
        """The Beta counts before each image. Past MEMORY they shrink to a tenth."""
        alpha, beta, beliefs = 1.0, 1.0, []
        for foreign, own in zip(is_foreign, is_own, strict=True):
            beliefs.append((alpha, beta))
            alpha, beta = alpha + foreign, beta + own
            if (total := alpha + beta) > self.options.MEMORY:
                alpha, beta = (1 + count / total * self.options.MEMORY / 10 for count in (alpha, beta))
        return beliefs
