"""Gradient steps on a context at test time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from fed import Deployed, Option, Prompt, Stream
from fed.clip.cohorts import Routine, alone, through_tower
from fed.utils.progress import progress

IMAGES_AT_ONCE = 256  # whose views are held in memory
START = Option(
    "local",
    choices=("local", "global", "clip"),
    help="the prompt to start from. clip is the dataset's template, as in the method's paper",
)

Loss = Callable[[Tensor], Tensor]  # of logits
MakeOptimiser = Callable[[list[Tensor]], Optimizer]


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def marginal_entropy(logits: Tensor) -> Tensor:
    """TPT's loss, [B, views, C] → [B]: the entropy of the views' mean prediction."""
    return entropy(logits.log_softmax(-1).logsumexp(1))


def starting_prompt(model: Deployed, start: str) -> Prompt:
    return getattr(model, f"{start}_prompt")


def views_kept(share: float, views: int) -> int:
    return max(1, math.floor(round(share * views, 9)))


def rate(setting: float, model: Deployed) -> float:
    """A negative setting stands for the training rate."""
    return model.lr if setting < 0 else setting


class Tuner:
    """A copy of a prompt, with an optimiser of its own.

    With a batch of contexts and a loss for each, every context takes its own step: SGD and Adam are elementwise.
    """

    def __init__(self, model: Deployed, start: Prompt, optimiser: MakeOptimiser) -> None:
        self._clip = model.clip
        self._prompt = start.with_context(start.context.detach().clone().requires_grad_())
        self._optimiser = optimiser([self._prompt.context])

    def logits(self, features: Tensor) -> Tensor:
        return self._clip.logits(features, self._prompt)

    def step(self, features: Tensor, loss: Callable[[Tensor], Tensor | None]) -> Routine[Tensor]:
        """Returns the logits from before the step. A loss of None takes no step."""

        @torch.enable_grad()
        def differentiate(class_features: Tensor) -> tuple[Tensor, bool]:
            logits = self._clip.logit_scale * features @ class_features.mT
            if (value := loss(logits)) is not None:
                value.sum().backward()
            return logits.detach(), value is not None

        self._optimiser.zero_grad()
        logits, has_loss = yield from through_tower(self._prompt, differentiate)
        if has_loss:
            self._optimiser.step()
        return logits

    def step_along(self, gradient: Tensor) -> None:
        self._prompt.context.grad = gradient
        self._optimiser.step()


class _SharedStart:
    """Every image's first step starts from the same prompt, so one forward pass serves all their backward passes."""

    @torch.enable_grad()
    def __init__(self, model: Deployed, start: Prompt, loss: Loss) -> None:
        self._context, self._loss = start.context.detach().requires_grad_(), loss
        self.scaled_features = model.clip.logit_scale * model.clip.text.encode(start.with_context(self._context))

    @torch.enable_grad()
    def gradient(self, views: Tensor) -> Tensor:
        loss = self._loss(views[None] @ self.scaled_features.T)
        return torch.autograd.grad(loss, self._context, retain_graph=True)[0]


def tune_singly(
    model: Deployed,
    start: Prompt,
    stream: Stream,
    images: Tensor,
    *,
    share: float,
    confident: bool,
    loss: Loss,
    optimiser: MakeOptimiser,
    steps: int = 1,
) -> Tensor:
    """Each image's logits under a prompt tuned on its own views. Many such prompts share a call of the text tower.

    It is tuned on the `share` of its views with the lowest entropy if `confident`, and otherwise the highest.
    """
    clip, size, logits = model.clip, model.contexts_at_once(start), []
    # That spares a third of the arithmetic, but takes a call for each image, which would leave a GPU idle.
    shared = _SharedStart(model, start, loss) if clip.device.type == "cpu" else None
    scaled_features = shared.scaled_features.detach() if shared else clip.logit_scale * clip.text.encode(start)
    with progress("Adapting to each image", "image", total=len(images), delay=2) as bar:
        for some in images.split(IMAGES_AT_ONCE):
            views = stream.views(some)
            count = views_kept(share, views.shape[1])
            chosen = entropy(views @ scaled_features.T).topk(count, largest=not confident).indices
            kept = views.take_along_dim(chosen[..., None], dim=1)
            for own, plain in zip(kept.split(size), stream.features[some].split(size), strict=True):
                copies = start.with_context(start.context.expand(len(own), *start.context.shape))
                tuner = Tuner(model, copies, optimiser)
                if shared:
                    tuner.step_along(torch.stack([shared.gradient(of_one) for of_one in own]))
                for _ in range(steps - 1 if shared else steps):
                    alone(clip.text, tuner.step(own, loss))
                logits.append(tuner.logits(plain[:, None])[:, 0])
                bar.update(len(own))
    return torch.cat(logits)
