"""Where a command's text goes, and in which format."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fed.utils.errors import UserError
from fed.utils.files import write_bytes


@dataclass(frozen=True)
class Output:
    file: Path | None  # none stands for the terminal
    style: str

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser, styles: Mapping[str, str]) -> None:
        """`styles` are by suffix."""
        parser.add_argument("--format", choices=list(styles.values()), help="by default the output's suffix, or text")
        parser.add_argument("--output", "-o", metavar="FILE", help="in place of the terminal")

    @classmethod
    def chosen(cls, args: argparse.Namespace, styles: Mapping[str, str]) -> "Output":
        file = Path(args.output).expanduser() if args.output else None
        if not (style := args.format or (styles.get(file.suffix.lower()) if file else "text")):
            raise UserError(f"the name {file} gives no format; end it in {', '.join(styles)}, or pass --format")
        return cls(file, style)

    def write(self, text: str, *remarks: str) -> None:
        """The `remarks` go to the terminal if the text does not."""
        if self.file is None:
            print(text)
            return
        encoding = "utf-8-sig" if self.style == "csv" else "utf-8"  # Excel takes a CSV for UTF-8 only by its mark
        write_bytes(self.file, f"{text}\n".encode(encoding, "backslashreplace"))
        print(f"Wrote {self.file}", *remarks, sep="\n")
