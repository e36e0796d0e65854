"""The rule of BTFL (Zhou et al. 2025, arXiv 2503.06633), on the global and the local prompt.

BTFL compares an image's likelihood at this client with its likelihood at the others. In the paper, both come from
statistics of image features, which clients upload. Here they come from the label histogram, as Blend's do.
"""

import math

import torch
from torch import Tensor

from fed import ADAPTER_REGISTRY, Deployed, Option, Readings, Stream
from fed.trainers.adapters.priors import CalibratedAdapter, calibrated, class_shares
from fed.trainers.adapters.tuning import entropy

__all__ = ["BTFL"]

_TINY = 1e-12


@ADAPTER_REGISTRY.register()
class BTFL(CalibratedAdapter):
    """Image by image, mixes the two prompts by a Beta belief in the share of other clients' images.

    The paper's likelihoods come from statistics of image features, which clients would have to upload. Ours come from
    the label histogram, as Blend's do. On validation with mini-clip, the two differed by at most 0.8 points.
    """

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
        logits = [model.logits(model.training_images, which) for which in ("global", "local")]
        return kept | {"entropies": entropy(torch.stack(logits) / kept["temperature"]).mean(1)}

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        log_global, log_local = calibrated(model, stream)
        global_entropy, local_entropy = entropy(log_global), entropy(log_local)
        usual_global, usual_local = model.calibration["entropies"].clamp(min=_TINY)  # mean entropies in training
        # Each image's log-likelihood under this client's label histogram, and under an even one.
        here = (log_global.exp() @ class_shares(model)).clamp(min=_TINY).log()
        largest_entropy = math.log(log_global.shape[1])
        elsewhere = -largest_entropy

        # A prompt that is less sure than usual discounts the likelihood on its side: local here, global elsewhere.
        local_doubt = (local_entropy / usual_local - 1).clamp(max=50).exp()
        global_doubt = (global_entropy / largest_entropy - 1).exp()
        log_ratio = here * local_doubt - elsewhere * global_doubt
        ratio = (1 + self.options.BOUND * log_ratio.abs().expm1().tanh()) ** log_ratio.sign()

        # An image changes the belief only if its likelihoods and both entropies agree on where it is from.
        is_foreign = (here < elsewhere) & (global_entropy < usual_global) & (local_entropy > usual_local)
        is_own = (here > elsewhere) & (global_entropy > usual_global) & (local_entropy < usual_local)
        counts = ratio.new_tensor(self._beliefs(is_foreign.tolist(), is_own.tolist()))
        alpha, beta = counts[:, :1], counts[:, 1:]

        # The global prompt's weight is the chance that the image is foreign, averaged over a grid of foreign shares.
        shares = torch.linspace(0.005, 0.995, 100).to(ratio)
        belief = ((alpha - 1) * shares.log() + (beta - 1) * (1 - shares).log()).softmax(1)
        weight = (belief * shares / (shares + (1 - shares) * ratio[:, None])).sum(1, keepdim=True)
        return log_local.lerp(log_global, weight).softmax(1), {"global_weight": weight.mean().item()}

    def _beliefs(self, is_foreign: list[bool], is_own: list[bool]) -> list[tuple[float, float]]:
        """The Beta counts of foreign and own images before each image. Past MEMORY in all, they shrink to a tenth."""
        alpha, beta, beliefs = 1.0, 1.0, []
        for foreign, own in zip(is_foreign, is_own, strict=True):
            beliefs.append((alpha, beta))
            alpha, beta = alpha + foreign, beta + own
            if (total := alpha + beta) > self.options.MEMORY:
                alpha, beta = (1 + count / total * self.options.MEMORY / 10 for count in (alpha, beta))
        return beliefs
