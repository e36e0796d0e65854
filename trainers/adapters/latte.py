"""Latte (Bao et al. 2025, "Collaborative Test-Time Adaptation of Vision-Language Models in Federated Learning").

The paper's clients exchange prototypes again and again as their images arrive. What a client uploads never depends on
what it has downloaded, so one exchange can carry all those. Each prototype is stamped with a time, the number of images
that every client has classified by then, and an image is classified with the prototypes of earlier times alone.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream
from fed.trainers.adapters.memory import read_out, remember, surest
from fed.trainers.adapters.tuning import ENSEMBLE, START, entropy, needs_of, starting_logits

__all__ = ["Latte"]

Prototypes = dict[str, Tensor]  # columns, with one row for each prototype

_NEGLIGIBLE = 1e-3  # as in the reference code, a shorter read-out counts as an empty memory
_FOREVER = torch.iinfo(torch.int64).max


@ADAPTER_REGISTRY.register()
class Latte(Adapter):
    """Online, with no gradient: a client scores by its own surest images, and by similar clients' prototypes.

    Each client keeps every class's images of lowest entropy, and uploads their weighted mean as a prototype. For each
    class, the server returns the nearest prototypes of other clients. The surest items of both kinds then add to the
    logits. The reading `external_share` is the share of those items that came from other clients.

    The defaults are its authors' for VLCS, and the `latte_*` grids have their values for the other datasets. To start
    as they do, set `START clip` and `ENSEMBLE True`. Compared with their code:

    - All of a stream's exchanges travel as one, with the same predictions as if the clients took turns.
    - A client with no image of a class yet gets the other clients' prototypes in the seed's order. Their code leaves
      that to an unstable sort, which may return the client itself.
    - Every client is in every exchange, and prototypes are always weighted by entropy, as in their defaults.
    """

    switched_off = {"ALPHA": 0.0}
    defaults = {
        "ALPHA": Option(0.3, at_least=0, help="the weight of the memory's logits"),
        "BETA": Option(6.0, at_least=0, help="how sharply an item's weight falls with its distance from the image"),
        "GAMMA": Option(6.0, at_least=0, help="how sharply an item's weight falls with its entropy"),
        "LOCAL_SIZE": Option(
            15, at_least=1, at_most=1000, help="the items for each class in the local memory, and in the merged one"
        ),
        "EXTERNAL_SIZE": Option(
            12, at_least=0, help="the other clients' prototypes that a client downloads for each class"
        ),
        "PERIOD": Option(1, at_least=1, help="the images that each client classifies between two exchanges"),
        "START": START,
        "ENSEMBLE": ENSEMBLE,
    }

    @property
    def needs(self) -> list[str]:
        return needs_of(self.options.START)

    def share(self, model: Deployed, stream: Stream) -> Prototypes:
        """A class's prototype is the weighted mean of its local memory. It is uploaded whenever that has changed."""
        options, logits = self.options, starting_logits(model, stream, self.options)
        labels, entropies = logits.argmax(1), _relative_entropy(logits)
        times = torch.arange(options.PERIOD, len(stream) + options.PERIOD, options.PERIOD, device=logits.device)
        uploads = []
        for label in labels.unique():
            images, held = remember(labels == label, entropies, options.LOCAL_SIZE)
            held = held[times.clamp(max=len(stream)) - 1]
            changed = (held != F.pad(held, (0, 0, 1, 0))[:-1]).any(1)
            weights = (-options.GAMMA * entropies[images]).where(held[changed], -torch.inf).softmax(1)
            weights /= (weights @ stream.features[images]).norm(dim=1, keepdim=True)
            uploads.append(
                {
                    "features": weights @ stream.features[images],
                    "entropies": _relative_entropy(weights @ logits[images]),  # logits are linear in the features
                    "labels": label.expand(len(weights)),
                    "since": times[changed],
                }
            )
        return {name: column.cpu() for name, column in _joined(uploads).items()}

    def combine(self, client: str, shares: Mapping[str, Prototypes]) -> Prototypes:
        """The client's external memory: for each class and time, the others' prototypes that are nearest to its own."""
        uploads = _joined(shares.values())
        senders = torch.cat([torch.full_like(share["labels"], at) for at, share in enumerate(shares.values())])
        own, count = list(shares).index(client), min(self.options.EXTERNAL_SIZE, len(shares) - 1)
        downloads = []
        for label in uploads["labels"].unique():
            is_of_class = uploads["labels"] == label
            of_class = _rows(uploads, is_of_class)
            times, places = of_class["since"].unique(return_inverse=True)
            # The server's table: each client's newest prototype at each time. Row 0 is a zero vector, for none yet.
            features = F.pad(of_class["features"], (0, 0, 1, 0))
            newest = torch.zeros(len(times), len(shares), dtype=torch.long)
            newest[places, senders[is_of_class]] = torch.arange(1, len(features))
            newest = newest.cummax(0).values
            similarities = (features[newest[:, own]] @ features.T).gather(1, newest)
            similarities[:, own] = -torch.inf
            nearest = newest.gather(1, similarities.argsort(descending=True, stable=True)[:, :count])
            rows, since, until = _spells(torch.zeros(len(times), len(features)).scatter(1, nearest, 1)[:, 1:], times)
            downloads.append(_rows(of_class, rows) | {"since": since, "until": until})
        return _joined(downloads)

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        options, features, logits = self.options, stream.features, starting_logits(model, stream, self.options)
        labels, entropies = logits.argmax(1), _relative_entropy(logits)
        received = {name: column.to(logits.device) for name, column in model.received.items()}
        now = torch.arange(len(stream), device=logits.device)[:, None]
        cosines, external_items, all_items = torch.zeros_like(logits), 0, 0
        for label in range(logits.shape[1]):
            images, held = remember(labels == label, entropies, options.LOCAL_SIZE)
            external = _rows(received, received["labels"] == label)
            held = torch.cat([held, (external["since"] <= now) & (now < external["until"])], dim=1)
            items = torch.cat([features[images], external["features"]])
            doubts = torch.cat([entropies[images], external["entropies"]])
            merged = surest(held, doubts, options.LOCAL_SIZE)
            recalled = read_out(features, items, merged * (-options.GAMMA * doubts).exp(), options.BETA)
            cosines[:, label] = (features * F.normalize(recalled)).sum(1) * (recalled.norm(dim=1) > _NEGLIGIBLE)
            external_items += int(merged[:, len(images) :].sum())
            all_items += int(merged.sum())
        adapted = logits + options.ALPHA * model.clip.logit_scale * cosines
        return adapted.softmax(1), {"external_share": external_items / all_items}


def _relative_entropy(logits: Tensor) -> Tensor:
    """The entropy as a share of the most that it can be: [N, C] → [N]."""
    return entropy(logits) / math.log(logits.shape[1])


def _spells(is_sent: Tensor, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each unbroken run of ones down a column of `is_sent`, [times, prototypes]: its column, its start and its end."""
    changes, bounds = F.pad(is_sent.T, (1, 1)).diff(), torch.cat([times, times.new_tensor([_FOREVER])])
    (columns, starts), (_, ends) = (changes > 0).nonzero().T, (changes < 0).nonzero().T
    return columns, bounds[starts], bounds[ends]


def _rows(prototypes: Prototypes, which: Tensor) -> Prototypes:
    return {name: column[which] for name, column in prototypes.items()}


def _joined(parts: Iterable[Prototypes]) -> Prototypes:
    parts = list(parts)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
