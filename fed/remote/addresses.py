"""HOST:PORT, read and written."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from fed.utils.errors import UserError

DEFAULT_PORT = 9092
LOOPBACK = "127.0.0.1"
THIS_MACHINE = LOOPBACK, "localhost"


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def server_address(given: str) -> str:
    """HOST:PORT from what the user gave as --server, which may lack the port."""
    with suppress(ValueError):
        parts = urlsplit(f"//{given}")
        if parts.hostname and re.fullmatch(r"[\w.:\[\]%-]*[\w.\]]", given) and parts.port != 0:
            return address(parts.hostname, parts.port or DEFAULT_PORT)
    raise UserError(f"--server is {given!r}; write HOST:PORT")
