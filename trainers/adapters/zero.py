"""ZERO (Farina et al. 2024, "Frustratingly Easy Test-Time Adaptation of Vision-Language Models")."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream
from fed.trainers.adapters.tuning import START, ViewScorer, entropy, needs_of, views_kept

__all__ = ["ZERO"]

_TIE_BREAK = 0.5  # the winner of a tie gains this much of a vote


@ADAPTER_REGISTRY.register()
class ZERO(Adapter):
    """An image's most confident views vote, with no gradient. Its probabilities are their shares of the votes.

    Half a vote breaks a tie.
    """

    switched_off = {}  # with no other view than the image itself
    defaults = {
        "SHARE": Option(
            0.3, above=0, at_most=1, help="the share of the `TTA.VIEWS` views that vote; at least one does"
        ),
        "START": START,
    }

    @property
    def needs(self) -> list[str]:
        return needs_of(self.options.START, "class_features")

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        scorer = ViewScorer(model, stream, self.options.START)
        votes = [count_votes(scorer.logits(stream.views(some), some), self.options.SHARE) for some in scorer.groups]
        return F.normalize(torch.cat(votes), p=1, dim=1), {}


def count_votes(logits: Tensor, share: float) -> Tensor:
    """Count the votes of the `share` of each image's views with the lowest entropy: [N, views, C] → [N, C].

    A tie is broken by the most confident discarded view that votes for one of the tied classes.
    """
    _, views, classes = logits.shape
    ranked = logits.take_along_dim(entropy(logits).argsort(stable=True)[..., None], dim=1)
    kept = views_kept(share, views)
    ballots = F.one_hot(ranked.argmax(2), classes).to(logits)
    votes = ballots[:, :kept].sum(1)

    is_top = votes == votes.amax(1, keepdim=True)
    has_tie = is_top.sum(1, keepdim=True) > 1
    # If no discarded view votes for a tied class, the logits of the first one decide; if all are kept, the last view's.
    last_resort = ranked[:, min(kept, views - 1)].masked_fill(~is_top, -torch.inf).argmax(1)
    spare_ballots = torch.cat([ballots[:, kept:], F.one_hot(last_resort, classes)[:, None]], dim=1)
    for_tied = spare_ballots * is_top[:, None]
    first = for_tied.sum(2).argmax(1)
    winner = for_tied.take_along_dim(first[:, None, None], dim=1)[:, 0]
    return votes + _TIE_BREAK * winner * has_tie
