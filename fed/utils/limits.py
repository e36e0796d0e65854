"""Sizes that no real use comes near. Input past one is refused before it can exhaust the machine."""

from fed.utils.errors import UserError

MOST_PIXELS = 300_000_000
MOST_ELONGATION = 1_000  # a backbone scales the shorter side up, and the longer with it
MOST_CLASSES = 100_000
MOST_CLIENTS = 100_000


def check_classes(count: int, source: object) -> None:
    """Raise UserError for more than `MOST_CLASSES` classes. The message names `source` as their origin."""
    if count > MOST_CLASSES:
        raise UserError(f"{source} has {count:,} classes, past the limit of {MOST_CLASSES:,}; check its labels")


def check_clients(count: int, source: object) -> None:
    """Raise UserError for more than `MOST_CLIENTS` clients. The message names `source` as their origin."""
    if count > MOST_CLIENTS:
        raise UserError(f"{source} makes {count:,} clients, past the limit of {MOST_CLIENTS:,}; group them")
