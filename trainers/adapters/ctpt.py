"""C-TPT (Yoon et al. 2024, "Calibrated Test-Time Prompt Tuning for Vision-Language Models via Text Feature
Dispersion")."""

from torch import Tensor

from fed import ADAPTER_REGISTRY, Option
from fed.trainers.adapters.tpt import TPT

__all__ = ["CTPT"]


@ADAPTER_REGISTRY.register()
class CTPT(TPT):
    """TPT, whose step also spreads the class features apart, so that its probabilities are better calibrated.

    It takes one step on the sum of its two terms, as its authors' scripts do. Their optional `--two_step` is left out.
    """

    defaults = {
        "LAMBDA": Option(
            50.0,
            at_least=0,
            help="the weight of the dispersion. The reference code has 50, and 20 on ImageNet's shifted test sets",
        )
    }

    def penalty(self, class_features: Tensor) -> Tensor:
        """Minus λ times the dispersion (ATFD): the class features' mean distance from their centroid."""
        deviations = class_features - class_features.mean(-2, keepdim=True)
        return -self.options.LAMBDA * deviations.norm(dim=-1).mean(-1)
