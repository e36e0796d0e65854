"""Mistakes that the user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Its message names the cause and the cure. The command line prints it as one line, with status 2."""

    def __str__(self) -> str:
        return " ".join(super().__str__().splitlines())


def unknown(kind: str, name: str, known: Iterable[str], otherwise: str = "") -> UserError:
    """An error that suggests the nearest known name, or else says `otherwise` or lists them all."""
    spellings = {candidate.lower(): candidate for candidate in known}
    if nearest := get_close_matches(name.lower(), spellings, n=1):
        cure = f"did you mean {spellings[nearest[0]]}?"
    else:
        cure = otherwise or f"choose from {', '.join(sorted(spellings.values()))}"
    return UserError(f"unknown {kind} {name!r}; {cure}")
