"""Reading the text that users write, and making it safe to print."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

import chardet

from fed.utils.errors import UserError
from fed.utils.limits import MOST_FILE_BYTES, read_within

_MOST_NAMED = 5
# With more Latin alphabets to choose from, a Western file that has few accents is often misread.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp1252", "cp1251", "koi8-r", "cp1253", "cp932", "gb18030", "big5", "cp949"),
)


def read_text(path: Path, what: str, most_bytes: int = MOST_FILE_BYTES) -> str:
    """The file's text, in whichever usual encoding. `what` names the kind of file in an error."""
    try:
        content = read_within(path, most_bytes)
        found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
        return content.decode(found["encoding"] or "utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise UserError(f"cannot read {what} {path} ({error.strerror}); check its path") from error
    except UnicodeError as error:
        raise UserError(f"{what} {path} is damaged ({error}); save it again as UTF-8") from error


def composed(name: str) -> str:
    """The name in Unicode's composed form, since macOS and Linux store accents differently."""
    return unicodedata.normalize("NFC", name)


def printable(text: object) -> str:
    """The text with control characters escaped, so that a name cannot break a line or command the terminal."""
    return "".join(ascii(one)[1:-1] if unicodedata.category(one) in ("Cc", "Cs") else one for one in str(text))


def no_formula(text: str) -> str:
    """The text as a CSV cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def a_few(things: Iterable[object], most: int = _MOST_NAMED) -> str:
    """The first few in a comma list, and how many more there are."""
    named = list(map(printable, things))
    return ", ".join(named[:most]) + (f" and {len(named) - most:,} more" if len(named) > most else "")
