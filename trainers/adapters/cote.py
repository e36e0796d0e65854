"""COTE's adaptation (Zhu et al., "Controllable Federated Prompt Learning at Test Time").

Equation numbers are the paper's. docs/cote.md gives the reason for each default that the paper leaves open.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Backbone, Deployed, Option, Prompt, Stream
from fed._progress import progress

from ._moda import alignment
from ._tuning import copies, entropy, sgd_step

__all__ = ["COTE"]

_IMAGES_AT_ONCE = 256  # whose views are held in memory


@ADAPTER_REGISTRY.register()
class COTE(Adapter):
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
    }

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, dict[str, float | str]]:
        options, clip, features = self.options, model.clip, stream.features
        prompts = {"local": model.local_prompt, "global": model.global_prompt, "clip": model.clip_prompt}

        logits = clip.logits(features, prompts[options.HISTOGRAM])
        psi = alignment(logits.argmax(1).bincount().tolist(), logits.shape[1], options.LAMBDA, options.D_MAX)
        route = options.TIE if psi == 0 else "global" if psi > 0 else "local"

        confidence = clip.logits(features, prompts[options.CONFIDENCE]).softmax(1).amax(1)  # Eq. 15
        is_high = confidence > options.TAU  # Eq. 16
        high, low = is_high.nonzero()[:, 0], (~is_high).nonzero()[:, 0]

        adapted = torch.empty_like(logits)
        if len(high):
            refined = self._refine(model, prompts[route], features[high])  # Eq. 17
            adapted[high] = clip.logits(features[high], refined)
        if len(low):
            start = prompts["clip" if route == "global" else "local"]  # Eq. 20
            adapted[low] = self._adapt_singly(model, start, stream, low)
        return adapted.softmax(1), {"psi": psi, "route": route, "high_share": len(high) / len(stream)}

    def _refine(self, model: Deployed, prompt: Prompt, features: Tensor) -> Prompt:
        """One pass of SGD towards the starting prompt's own predictions."""
        if lr := _rate(self.options.HIGH_LR, model):
            labels = model.clip.logits(features, prompt).argmax(1)  # Eq. 18
            for batch in zip(features.split(model.batch_size), labels.split(model.batch_size), strict=True):
                prompt = sgd_step(prompt, partial(_high_loss, model.clip, *batch), lr)
        return prompt

    def _adapt_singly(self, model: Deployed, start: Prompt, stream: Stream, low: Tensor) -> Tensor:
        """Each image's logits under a prompt of its own. Many such prompts share a call of the text tower."""
        clip = model.clip
        if not (lr := _rate(self.options.LOW_LR, model)):
            return clip.logits(stream.features[low], start)
        logits = []
        with progress("Low-confidence images", "image", total=len(low), delay=2) as bar:
            for images in low.split(_IMAGES_AT_ONCE):
                kept = self._select_views(clip, start, stream.views(images))
                size = model.contexts_at_once(start)
                for views, plain in zip(kept.split(size), stream.features[images].split(size), strict=True):
                    loss = partial(_tpt_loss if self.options.LOW_LOSS == "tpt" else _low_loss, clip, views)
                    tuned = sgd_step(copies(start, len(views)), loss, lr)
                    logits.append(clip.logits(plain[:, None], tuned)[:, 0])
                    bar.update(len(views))
        return torch.cat(logits)

    def _select_views(self, clip: Backbone, prompt: Prompt, views: Tensor) -> Tensor:
        """The share β of each image's views with the highest entropy (Eq. 21), or for TPT's loss the lowest."""
        count = max(1, math.floor(round(self.options.BETA * views.shape[1], 9)))
        order = entropy(clip.logits(views, prompt)).topk(count, largest=self.options.LOW_LOSS == "paper").indices
        return views.take_along_dim(order[..., None], dim=1)


def _rate(setting: float, model: Deployed) -> float:
    return model.lr if setting < 0 else setting


def _high_loss(clip: Backbone, features: Tensor, labels: Tensor, prompt: Prompt) -> Tensor:
    """Eq. 19."""
    return F.cross_entropy(clip.logits(features, prompt), labels)


def _low_loss(clip: Backbone, views: Tensor, prompts: Prompt) -> Tensor:
    """Eq. 22, for each image. As printed, it raises the entropy."""
    return -entropy(clip.logits(views, prompts)).mean(1)


def _tpt_loss(clip: Backbone, views: Tensor, prompts: Prompt) -> Tensor:
    """For each image, the entropy of its views' mean prediction (Shu et al. 2022)."""
    return entropy(clip.logits(views, prompts).log_softmax(-1).logsumexp(1))
