"""COTE's adaptation (Zhu et al., "Controllable Federated Prompt Learning at Test Time").

Equation numbers are the paper's. The options' help gives the reason for each default that the paper leaves open.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import SGD

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream, Tuner
from fed.trainers.adapters.moda import alignment
from fed.trainers.adapters.tuning import entropy, marginal_entropy, rate, tune_singly

__all__ = ["COTE"]


@ADAPTER_REGISTRY.register()
class COTE(Adapter):
    """Picks a starting prompt by MoDA, then tunes it on confident images together and on the others singly."""

    steps_in_cohorts = True
    switched_off = {"HIGH_LR": 0.0, "LOW_LR": 0.0, "ROUTING": False}
    defaults = {
        "LAMBDA": Option(0.9, at_least=0, help="the paper's λ, in ψ = M − λ·M_csi. Figure 3 varies it"),
        "TAU": Option(
            0.7,
            at_least=0,
            at_most=1,
            help="the paper's τ: the top probability above which an image is high-confidence",
        ),
        "BETA": Option(0.1, above=0, at_most=1, help="the paper's share of views kept; at least one view is"),
        "D_MAX": Option(
            "1-1/k",
            choices=("1-1/k", "1/k"),
            help="the largest deviation, by which the regularity R is scaled. Eq. 8 prints 1/k, but the deviation "
            "reaches 1 − 1/k, which would make R negative. With `1/k`, R is floored at 0",
        ),
        "HISTOGRAM": Option(
            "local",
            choices=("local", "global", "clip"),
            help="the prompt whose predictions MoDA counts. The text says the deployed model and Figure 2 says CLIP; "
            "local was 7 points better on validation, with the stand-in mini-clip",
        ),
        "CONFIDENCE": Option(
            "clip",
            choices=("clip", "local"),
            help="the prompt whose top probability is compared with τ. The method section says CLIP, and the "
            "introduction the local prompt",
        ),
        "TIE": Option(
            "local",
            choices=("local", "global"),
            help="the route at ψ = 0. ψ is taken as 0 when one class is predicted throughout",
        ),
        "LOW_LOSS": Option(
            "paper",
            choices=("paper", "tpt"),
            help="the loss for low-confidence images. Eq. 22 raises the entropy, the reverse of TPT, which it cites. "
            "`tpt` lowers the entropy of the most confident views' mean prediction",
        ),
        "HIGH_LR": Option(
            -1.0,
            at_least=0,
            help="the learning rate for high-confidence images, which the paper does not give; -1 is the training "
            "rate, and 0 leaves the step out. Steps are plain SGD, with no momentum or decay",
        ),
        "LOW_LR": Option(-1.0, at_least=0, help="like `HIGH_LR`, for low-confidence images"),
        "STATISTIC": Option(
            "moda",
            choices=("moda", "gini", "entropy", "regularity"),
            help="Table 3: the statistic behind ψ. Each is compared with the same statistic of the even histogram",
        ),
        "BRANCH": Option(
            "both", choices=("both", "high", "low"), help="Table 4: high or low sends every image down that branch"
        ),
        "ROUTING": Option(
            True,
            help="Table 4: False always starts from the local prompt. The paper's columns equal its PromptFL+FT and "
            "TPT rows, so it seems to drop the routing",
        ),
        "PHI": Option(
            -1.0,
            at_least=0,
            at_most=1,
            help="Figure 3: a fixed φ, the weight of the regularity in MoDA; -1 is the adaptive φ",
        ),
    }

    @property
    def needs(self) -> list[str]:
        """With both rates at 0 only the routing is left, which needs no prompt."""
        options = self.options
        needs = ["global"] if options.ROUTING or options.HISTOGRAM == "global" else []
        return [*needs, "prompt"] if options.HIGH_LR or options.LOW_LR else needs

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        options = self.options

        logits = model.logits(stream, options.HISTOGRAM)
        counts = logits.argmax(1).bincount().tolist()
        phi = None if options.PHI < 0 else options.PHI
        psi = alignment(counts, logits.shape[1], options.LAMBDA, options.D_MAX, options.STATISTIC, phi)
        route = self._route(psi)

        confidence = model.logits(stream, options.CONFIDENCE).softmax(1).amax(1)  # Eq. 15
        is_high = confidence > options.TAU  # Eq. 16
        if options.BRANCH != "both":
            is_high.fill_(options.BRANCH == "high")
        high, low = is_high.nonzero()[:, 0], (~is_high).nonzero()[:, 0]

        adapted = torch.empty_like(logits)
        if len(high):
            adapted[high] = self._adapt_together(model, route, stream, high)  # Eq. 17
        if len(low):
            start = "clip" if route == "global" else "local"  # Eq. 20
            adapted[low] = self._adapt_singly(model, start, stream, low)
        return adapted.softmax(1), {"psi": psi, "route": route, "high_share": len(high) / len(stream)}

    def _route(self, psi: float) -> str:
        """The prompt to start from. With ψ > 0 the predictions are spread evenly, so the data is taken for foreign."""
        if psi < 0 or not self.options.ROUTING:
            return "local"
        return "global" if psi > 0 else self.options.TIE

    def _adapt_together(self, model: Deployed, start: str, stream: Stream, high: Tensor) -> Tensor:
        """The logits of the images at the indices `high`, after one pass of SGD towards the start's own predictions."""
        logits = model.logits(stream, start)
        if not (lr := rate(self.options.HIGH_LR, model)):
            return logits[high]
        tuner, offset = Tuner(model, model.prompt(start), partial(SGD, lr=lr)), model.offset(stream, start)
        labels = logits.argmax(1)  # Eq. 18
        for batch in high.split(model.batch_size):
            tuner.step(stream.features[batch], partial(F.cross_entropy, target=labels[batch]), offset[batch])  # Eq. 19
        return tuner.logits(stream.features[high], offset[high])

    def _adapt_singly(self, model: Deployed, start: str, stream: Stream, low: Tensor) -> Tensor:
        """The logits of the images at the indices `low`, each after one SGD step on its own views.

        The step uses the views of highest entropy (Eq. 21), or with LOW_LOSS tpt those of lowest entropy.
        """
        if not (lr := rate(self.options.LOW_LR, model)):
            return model.logits(stream, start)[low]
        as_tpt = self.options.LOW_LOSS == "tpt"
        loss = marginal_entropy if as_tpt else _low_loss
        step = partial(tune_singly, share=self.options.BETA, confident=as_tpt, loss=loss, optimiser=partial(SGD, lr=lr))
        return step(model, start, stream, low)


def _low_loss(logits: Tensor) -> Tensor:
    """Eq. 22 for each image, [B, views, C] → [B]. As the paper prints it, minimising it raises the entropy."""
    return -entropy(logits).mean(1)
