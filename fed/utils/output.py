"""Where a command's text goes, and in which format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fed.utils.errors import UserError
from fed.utils.files import write_bytes


@dataclass(frozen=True)
class Output:
    """The destination of a command's text, and the format that the user asked for.

    Args:
        file: the file to write, or None for the terminal.
        style: the name of the format, such as "text" or "csv". The caller formats the text.
    """

    file: Path | None
    style: str

    @classmethod
    def chosen(cls, path: str | None, style: str | None, styles: Mapping[str, str]) -> "Output":
        """From the flags --output and --format. `styles` gives the format for each suffix."""
        file = Path(path).expanduser() if path else None
        if not (style := style or (styles.get(file.suffix.lower()) if file else "text")):
            raise UserError(f"the name {file} gives no format; end it in {', '.join(styles)}, or pass --format")
        return cls(file, style)

    def write(self, text: str, *remarks: str) -> None:
        """If the text goes to a file, the terminal gets the `remarks`."""
        if self.file is None:
            print(text)
            return
        # Excel reads a CSV file as UTF-8 only if it starts with a byte-order mark.
        encoding = "utf-8-sig" if self.style == "csv" else "utf-8"
        write_bytes(self.file, f"{text}\n".encode(encoding, "backslashreplace"))
        print(f"Wrote {self.file}", *remarks, sep="\n")
