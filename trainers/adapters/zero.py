"""ZERO (Farina et al. 2024, "Frustratingly Easy Test-Time Adaptation of Vision-Language Models")."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Stream
from fed.trainers.adapters.tuning import IMAGES_AT_ONCE, START, entropy, starting_prompt, views_kept

__all__ = ["ZERO"]

_TIE_BREAK = 0.5  # of a vote


@ADAPTER_REGISTRY.register()
class ZERO(Adapter):
    """An image's most confident views vote, with no gradient. Its probabilities are their shares of the votes."""

    defaults = {
        "SHARE": Option(
            0.3, above=0, at_most=1, help="the share of the `TTA.VIEWS` views that vote; at least one does"
        ),
        "START": START,
    }

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, dict[str, float | str]]:
        texts = model.clip.logit_scale * model.clip.text.encode(starting_prompt(model, self.options.START))
        vote = partial(_votes, share=self.options.SHARE)
        votes = [vote(stream.views(some) @ texts.T) for some in torch.arange(len(stream)).split(IMAGES_AT_ONCE)]
        return F.normalize(torch.cat(votes), p=1, dim=1), {}


def _votes(logits: Tensor, share: float) -> Tensor:
    """[N, views, C] → [N, C]. A tie goes to the first discarded view that backs one of the tied classes."""
    ranked = logits.take_along_dim(entropy(logits).argsort(stable=True)[..., None], dim=1)
    kept, ballots = views_kept(share, ranked.shape[1]), F.one_hot(ranked.argmax(2), ranked.shape[2]).to(logits)
    votes = ballots[:, :kept].sum(1)
    is_tied = votes == votes.amax(1, keepdim=True)
    # If none does, the first discarded view's logits decide, or the last view's if all are kept.
    last_resort = ranked[:, min(kept, ranked.shape[1] - 1)].masked_fill(~is_tied, -torch.inf).argmax(1)
    backing = torch.cat([ballots[:, kept:], F.one_hot(last_resort, votes.shape[1])[:, None]], dim=1) * is_tied[:, None]
    winner = backing.take_along_dim(backing.sum(2).argmax(1)[:, None, None], dim=1)[:, 0]
    return votes + _TIE_BREAK * winner * (is_tied.sum(1, keepdim=True) > 1)
