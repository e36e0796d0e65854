"""COTE's adaptation (Zhu et al., "Controllable Federated Prompt Learning at Test Time").

Equation numbers are the paper's. docs/cote.md gives the reason for each default that the paper leaves open.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import SGD

from fed import ADAPTER_REGISTRY, Deployed, Option, Prompt, Stream
from fed.clip.cohorts import Routine
from fed.testtime.adapter import Readings, SteppingAdapter
from fed.trainers.adapters.moda import alignment
from fed.trainers.adapters.tuning import Tuner, entropy, marginal_entropy, rate, tune_singly

__all__ = ["COTE"]


@ADAPTER_REGISTRY.register()
class COTE(SteppingAdapter):
    """Picks a starting prompt by MoDA, then tunes it on confident images together and on the others singly."""

    defaults = {
        "LAMBDA": Option(0.9, at_least=0),
        "TAU": Option(0.7, at_least=0, at_most=1),
        "BETA": Option(0.1, above=0, at_most=1),
        "D_MAX": Option("1-1/k", choices=("1-1/k", "1/k")),
        "HISTOGRAM": Option("local", choices=("local", "global", "clip")),
        "CONFIDENCE": Option("clip", choices=("clip", "local")),
        "TIE": Option("local", choices=("local", "global")),
        "LOW_LOSS": Option("paper", choices=("paper", "tpt")),
        "HIGH_LR": Option(-1.0, at_least=0),  # -1: the training rate; 0: no step
        "LOW_LR": Option(-1.0, at_least=0),
        # The paper's ablations: Table 3, Table 4 and Figure 3.
        "STATISTIC": Option("moda", choices=("moda", "gini", "entropy", "regularity")),
        "BRANCH": Option("both", choices=("both", "high", "low")),
        "ROUTING": True,
        "PHI": Option(-1.0, at_least=0, at_most=1),  # -1: adaptive
    }

    def predict_in_steps(self, model: Deployed, stream: Stream) -> Routine[tuple[Tensor, Readings]]:
        options, clip, features = self.options, model.clip, stream.features
        prompts = {"local": model.local_prompt, "global": model.global_prompt, "clip": model.clip_prompt}

        logits = clip.logits(features, prompts[options.HISTOGRAM])
        counts, phi = logits.argmax(1).bincount().tolist(), None if options.PHI < 0 else options.PHI
        psi = alignment(counts, logits.shape[1], options.LAMBDA, options.D_MAX, options.STATISTIC, phi)
        route = "local" if psi < 0 or not options.ROUTING else "global" if psi > 0 else options.TIE

        confidence = clip.logits(features, prompts[options.CONFIDENCE]).softmax(1).amax(1)  # Eq. 15
        is_high = confidence > options.TAU  # Eq. 16
        if options.BRANCH != "both":
            is_high.fill_(options.BRANCH == "high")
        high, low = is_high.nonzero()[:, 0], (~is_high).nonzero()[:, 0]

        adapted = torch.empty_like(logits)
        if len(high):
            adapted[high] = yield from self._adapt_together(model, prompts[route], features[high])  # Eq. 17
        if len(low):
            start = "clip" if route == "global" else "local"  # Eq. 20
            adapted[low] = stream.once_per_image(start, low, partial(self._adapt_singly, model, prompts[start], stream))
        return adapted.softmax(1), {"psi": psi, "route": route, "high_share": len(high) / len(stream)}

    def _adapt_together(self, model: Deployed, start: Prompt, features: Tensor) -> Routine[Tensor]:
        """One pass of SGD towards the starting prompt's own predictions."""
        logits = model.clip.logits(features, start)
        if not (lr := rate(self.options.HIGH_LR, model)):
            return logits
        tuner, labels = Tuner(model, start, partial(SGD, lr=lr)), logits.argmax(1)  # Eq. 18
        for batch, target in zip(features.split(model.batch_size), labels.split(model.batch_size), strict=True):
            yield from tuner.step(batch, partial(F.cross_entropy, target=target))  # Eq. 19
        return tuner.logits(features)

    def _adapt_singly(self, model: Deployed, start: Prompt, stream: Stream, low: Tensor) -> Tensor:
        """One SGD step on each image's views of highest entropy (Eq. 21), or TPT's step on those of lowest."""
        if not (lr := rate(self.options.LOW_LR, model)):
            return model.clip.logits(stream.features[low], start)
        as_tpt = self.options.LOW_LOSS == "tpt"
        loss, sgd = marginal_entropy if as_tpt else _low_loss, partial(SGD, lr=lr)
        return tune_singly(
            model, start, stream, low, share=self.options.BETA, confident=as_tpt, loss=loss, optimiser=sgd
        )


def _low_loss(logits: Tensor) -> Tensor:
    """Eq. 22, for each image. As printed, it raises the entropy."""
    return -entropy(logits).mean(1)
