"""Keeps out of the scores the images of a user's own data that would falsify them. Training is left as it is."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fed.data.images import Picture
from fed.data.streams import Example
from fed.evaluation.federation import Federation, all_examples, val_is_test
from fed.utils.errors import UserError

# Why an image is not scored.
TRAINED = "a copy of a training image"
CONFLICT = "the same image has another label too"
REPEATED = "a copy of another image that is scored"
TESTED = "a validation image that is a copy of a test image"

LeftOut = dict[Hashable, str]  # by `place_of` each image


def place_of(picture: Picture) -> Hashable:
    """What tells an image from its copies: its path, or its array."""
    return picture.source if isinstance(picture.source, str) else id(picture.source)


def screened(
    federation: Federation, datasets: Mapping[str, Any], split: str, is_pooled: bool, seen: Collection[str]
) -> tuple[Federation, LeftOut]:
    """The federation without those images, and why each was left out. No client gains or loses any other.

    Args:
        datasets: by title. Only those that are the user's own are screened.
        split: the side that the streams hold, "test" or "val".
        is_pooled: whether the protocol has dealt the sides anew.
        seen: the fingerprints of the images that this run trains on, and that earlier runs did.
    """
    own = {title: dataset for title, dataset in datasets.items() if getattr(dataset, "is_own_data", False)}
    if not own:
        return federation, {}
    trained = {*seen, *(one.picture.identity for client in federation.clients.values() for one in client.train)}
    left_out: LeftOut = {}
    screens = {title: _Screen(dataset, trained, is_pooled, left_out) for title, dataset in own.items()}

    def kept(title: str, examples: Sequence[Example], side: str = split) -> list[Example]:
        return screens[title].kept(examples, side) if title in screens else list(examples)

    clients = {
        name: replace(
            client,
            streams={column: kept(client.dataset, stream) for column, stream in client.streams.items()},
            val=kept(client.dataset, client.val, "val"),
        )
        for name, client in federation.clients.items()
    }
    held_out = [replace(test, examples=kept(test.dataset, test.examples)) for test in federation.held_out]
    after = Federation(clients, held_out)
    for title, column in sorted(_scored_columns(federation) - _scored_columns(after)):
        raise UserError(
            f"no {split} image of {title} is left{'' if column == 'accuracy' else f' for {column}'}, since each is a "
            f"copy of a training image or has two labels; add {split} images that are new"
        )
    return after, left_out


def conflicting(examples: Sequence[Example]) -> set[str]:
    """The fingerprints of the images that have more than one label."""
    labels = defaultdict(set)
    for example in examples:
        labels[example.picture.fingerprint].add(example.label)
    return {fingerprint for fingerprint, found in labels.items() if len(found) > 1}


class _Screen:
    """Screens one dataset's images, and notes in `left_out` why it drops each."""

    def __init__(self, dataset: Any, trained: Collection[str], is_pooled: bool, left_out: LeftOut) -> None:
        sides = all_examples(dataset)
        self._trained, self._left_out = trained, left_out
        self._conflicting = conflicting([example for examples in sides.values() for example in examples])
        has_sides = not (is_pooled or val_is_test(dataset))
        self._tested = {example.picture.fingerprint for example in sides["test"] if has_sides}
        self._first: dict[tuple[str, int, str], Hashable] = {}  # which copy is scored, by side, site and fingerprint

    def kept(self, examples: Sequence[Example], side: str) -> list[Example]:
        reasons = [self._reason(example, side) for example in examples]
        self._left_out |= {place_of(one.picture): why for one, why in zip(examples, reasons, strict=True) if why}
        return [example for example, why in zip(examples, reasons, strict=True) if not why]

    def _reason(self, example: Example, side: str) -> str:
        picture, place = example.picture, place_of(example.picture)
        if picture.fingerprint in self._trained or picture.identity in self._trained:
            return TRAINED
        if picture.fingerprint in self._conflicting:
            return CONFLICT
        if side == "val" and picture.fingerprint in self._tested:
            return TESTED
        # A stream may repeat one file on purpose, as BRFL's do.
        return "" if self._first.setdefault((side, example.domain, picture.fingerprint), place) == place else REPEATED


def _scored_columns(federation: Federation) -> set[tuple[str, str]]:
    """Each dataset and column that has an image."""
    clients = federation.clients.values()
    own = {(client.dataset, column) for client in clients for column, stream in client.streams.items() if stream}
    return own | {(test.dataset, test.column) for test in federation.held_out if test.examples}
