"""The plain ways that ours are timed against. They do what the papers' code does, through open_clip's own layers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fed.clip.backbone import Backbone
from fed.clip.precision import PRECISIONS, run_tower
from fed.data.images import Picture
from fed.data.views import View
from fed.federation.optimisation import Optimisation
from fed.speed.workloads import CONTEXT_TOKENS, LR, TEXTS

_NO_BUDGET_GB = 1e6


def plain_twin(clip: Backbone) -> Backbone:
    """A backbone with the same weights, but with no fast paths and no memory budget to cut its work into chunks."""
    twin = Backbone(clip.model, clip.text.tokenizer, clip.device, precision=clip.precision, memory_gb=_NO_BUDGET_GB)
    twin.text.shares_prefix, twin.image.blocks = False, []
    return twin


def coop_encoder(clip: Backbone, truncated: bool = False) -> Callable[[Tensor], Tensor]:
    """CoOp's text encoder for the workload's classes, as a function from a context, [M, D], to features, [C, E].

    Every position of every class goes through the tower. As in CoOp, the frozen words are embedded beforehand.

    Args:
        clip: the backbone.
        truncated: whether to drop the padding after the end of the longest prompt.
    """
    tower, tokens = clip.text.tower, clip.text.tokens(TEXTS, CONTEXT_TOKENS).to(clip.device)
    length = int(tokens.argmax(1).max()) + 1 if truncated else tokens.shape[1]
    embedded, projection = tower.token_embedding(tokens[:, :length]), tower.text_projection

    def encode(context: Tensor) -> Tensor:
        x = torch.cat([embedded[:, :1], context.expand(len(tokens), -1, -1), embedded[:, 1 + len(context) :]], 1)
        x = tower.transformer(x + tower.positional_embedding[:length], attn_mask=tower.attn_mask[:length, :length])
        ends = tower.ln_final(x)[torch.arange(len(tokens)), tokens.argmax(1)]
        return F.normalize(projection(ends) if isinstance(projection, nn.Linear) else ends @ projection, dim=-1)

    return partial(run_tower, PRECISIONS[clip.precision], clip.device, encode)


@torch.no_grad()
def image_features(clip: Backbone, pixels: Tensor) -> Tensor:
    """Unit features by open_clip's own pass: [N, 3, H, W] → [N, E]."""
    encode = partial(clip.model.encode_image, normalize=True)
    return run_tower(PRECISIONS[clip.precision], clip.device, encode, pixels.to(clip.device))


def promptfl_round(clip: Backbone, start: Tensor, batches: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """The averaged context, [M, D], after a round of PromptFL in which each client takes one step.

    Reading the images is not timed, since a data loader's workers would do it in the background.

    Args:
        clip: the backbone.
        start: the context that the server sends, [M, D].
        batches: for each client, its pixels, [N, 3, H, W], and labels, [N].
    """
    encode, defaults = coop_encoder(clip), Optimisation()
    uploads = []
    for pixels, labels in batches:
        context = start.clone().requires_grad_()
        optimiser = torch.optim.SGD([context], LR, defaults.momentum, weight_decay=defaults.weight_decay)
        logits = clip.logit_scale * image_features(clip, pixels) @ encode(context).T
        F.cross_entropy(logits, labels.to(clip.device)).backward()
        optimiser.step()
        uploads.append(context.detach())
    return torch.stack(uploads).mean(0)


def tpt(clip: Backbone, start: Tensor, picture: Picture, views: int, share: float, lr: float) -> Tensor:
    """One image's class probabilities, [1, C], after one step of TPT.

    Args:
        clip: the backbone.
        start: the context to tune, [M, D].
        picture: the image.
        views: how many views to make, the image itself included.
        share: the share of the views, those of lowest entropy, that the loss uses.
        lr: AdamW's learning rate.
    """
    encode, image, context = coop_encoder(clip), picture.render(), start.clone().requires_grad_()
    crops = [View(picture, 1, number).of(image, clip.image.size) for number in range(1, views)]
    pixels = torch.stack([clip.preprocess(view) for view in (image, *crops)])
    optimiser = torch.optim.AdamW([context], lr)
    predictions = (clip.logit_scale * image_features(clip, pixels) @ encode(context).T).softmax(1)
    confident = torch.special.entr(predictions).sum(1).argsort()[: int(share * views)]
    mean = predictions[confident].mean(0).clamp(min=torch.finfo(predictions.dtype).tiny)
    torch.special.entr(mean).sum().backward()
    optimiser.step()
    with torch.no_grad():
        return (clip.logit_scale * image_features(clip, pixels[:1]) @ encode(context).T).softmax(1)
