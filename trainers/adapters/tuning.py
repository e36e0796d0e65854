"""Gradient steps on a context at test time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from fed import Deployed, Option, Prompt, Stream
from fed.clip.cohorts import Routine, alone, through_tower
from fed.utils.progress import progress

IMAGES_AT_ONCE = 256  # how many images' views are held in memory together
START = Option(
    "local",
    choices=("local", "global", "clip"),
    help="the prompt to start from. clip is the dataset's template, as in the method's paper",
)

Loss = Callable[[Tensor], Tensor]  # from logits to a loss
MakeOptimiser = Callable[[list[Tensor]], Optimizer]


def entropy(logits: Tensor) -> Tensor:
    """The entropy in nats of the softmax over the last dimension: [..., C] → [...]."""
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def marginal_entropy(logits: Tensor) -> Tensor:
    """TPT's loss, [B, views, C] → [B]: the entropy of the views' mean prediction."""
    return entropy(logits.log_softmax(-1).logsumexp(1))


def starting_prompt(model: Deployed, start: str) -> Prompt:
    """The client's "local", "global" or "clip" prompt."""
    return getattr(model, f"{start}_prompt")


def views_kept(share: float, views: int) -> int:
    """This share of the views, rounded down, but at least one."""
    return max(1, math.floor(round(share * views, 9)))  # without round(), 0.29 × 100 would give 28


def rate(setting: float, model: Deployed) -> float:
    """The learning rate that a key asks for: its value, or the training rate if the value is negative."""
    return model.lr if setting < 0 else setting


class Tuner:
    """A copy of a prompt, with an optimiser of its own for the context.

    Given a batch of contexts and a loss for each, every context takes its own step, since SGD and Adam are elementwise.

    Args:
        model: the client, for its backbone.
        start: the prompt to copy, which is left unchanged.
        optimiser: makes an optimiser from a list of parameters.
    """

    def __init__(self, model: Deployed, start: Prompt, optimiser: MakeOptimiser) -> None:
        self._clip = model.clip
        self._prompt = start.with_context(start.context.detach().clone().requires_grad_())
        self._optimiser = optimiser([self._prompt.context])

    def logits(self, features: Tensor) -> Tensor:
        """Class scores under the prompt as tuned so far: [N, E] → [N, C], or [B, N, E] → [B, N, C] for B contexts."""
        return self._clip.logits(features, self._prompt)

    def step(self, features: Tensor, loss: Callable[[Tensor], Tensor | None]) -> Routine[Tensor]:
        """Take one step, and return the logits from before it.

        Args:
            features: [N, E], or [B, N, E] for B contexts.
            loss: from the logits to a loss, or to one for each context. If it returns None, no step is taken.
        """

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
        """Take one step with a gradient that was computed elsewhere, in the shape of the context."""
        self._prompt.context.grad = gradient
        self._optimiser.step()


class SharedStart:
    """Every image's first step starts from the same prompt, so one forward pass serves all their backward passes."""

    @torch.enable_grad()
    def __init__(self, model: Deployed, start: Prompt, loss: Loss) -> None:
        self._context, self._loss = start.context.detach().requires_grad_(), loss
        self.scaled_features = model.clip.logit_scale * model.clip.text.encode(start.with_context(self._context))

    @torch.enable_grad()
    def gradient(self, views: Tensor) -> Tensor:
        """The gradient of one image's loss at the starting context, from the features of its views, [views, E]."""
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
    """Tune a copy of the prompt on each image's own views, and return the images' logits under their copies, [B, C].

    Many copies share one call of the text tower.

    Args:
        model: the client.
        start: the prompt that every copy starts from.
        stream: gives the images' features and views.
        images: [B], indices into the stream.
        share: the share of an image's views that its loss uses.
        confident: whether those are the views of lowest entropy, or of highest.
        loss: from the views' logits, [B, views, C], to a loss for each image, [B].
        optimiser: makes an optimiser from a list of parameters.
        steps: steps for each image.
    """
    clip, copies_at_once = model.clip, model.contexts_at_once(start)
    # Sharing the first forward pass saves a third of the arithmetic. But it needs a backward call for each image,
    # which would leave a GPU idle.
    shared = SharedStart(model, start, loss) if clip.device.type == "cpu" else None
    scaled_features = shared.scaled_features.detach() if shared else clip.logit_scale * clip.text.encode(start)
    logits = []
    with progress("Adapting to each image", "image", total=len(images), delay=2) as bar:
        for indices in images.split(IMAGES_AT_ONCE):
            all_views = stream.views(indices)
            count = views_kept(share, all_views.shape[1])
            chosen = entropy(all_views @ scaled_features.T).topk(count, largest=not confident).indices
            kept = all_views.take_along_dim(chosen[..., None], dim=1)
            groups = zip(kept.split(copies_at_once), stream.features[indices].split(copies_at_once), strict=True)
            for views, originals in groups:
                copies = start.with_context(start.context.expand(len(views), *start.context.shape))
                tuner = Tuner(model, copies, optimiser)
                if shared:
                    tuner.step_along(torch.stack([shared.gradient(of_image) for of_image in views]))
                for _ in range(steps - 1 if shared else steps):
                    alone(clip.text, tuner.step(views, loss))
                logits.append(tuner.logits(originals[:, None])[:, 0])
                bar.update(len(views))
    return torch.cat(logits)
