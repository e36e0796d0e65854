"""Text that users write, and their text on its way out."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

import ftfy

from fed.utils.errors import UserError

_MOST_NAMED = 5


def read_text(path: Path, what: str) -> str:
    try:
        return ftfy.guess_bytes(path.read_bytes())[0].removeprefix("\ufeff")
    except OSError as error:
        raise UserError(f"cannot read {what} {path} ({error.strerror}); check its path") from error
    except UnicodeError as error:
        raise UserError(f"{what} {path} is damaged ({error}); save it again as UTF-8") from error


def composed(name: str) -> str:
    """macOS and Linux spell an accent differently."""
    return unicodedata.normalize("NFC", name)


def printable(text: object) -> str:
    """So that a name cannot break a line or steer the terminal."""
    return "".join(ascii(one)[1:-1] if unicodedata.category(one) in ("Cc", "Cs") else one for one in str(text))


def no_formula(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def a_few(things: Iterable[object], most: int = _MOST_NAMED) -> str:
    named = list(map(printable, things))
    return ", ".join(named[:most]) + (f" and {len(named) - most:,} more" if len(named) > most else "")
