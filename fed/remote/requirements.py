"""The check to make before importing the rest of this package, which needs the flower extra."""

import os
from importlib.util import find_spec

from fed.utils.errors import UserError


def require_flower() -> None:
    if os.name != "posix":
        raise UserError("several machines need Linux or macOS; on Windows, use WSL")
    if not all(map(find_spec, ("flwr", "psutil", "tenacity", "tomli_w"))):
        raise UserError("several machines need Flower; install it with: pip install 'fedprompt[flower]'")
