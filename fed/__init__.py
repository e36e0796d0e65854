"""Federated prompt learning for CLIP, with adaptation at test time.

Public is what the docs show of the names in `__all__`, `fed.dassl` and `fed.testing`. The names are listed in
`__init__.pyi`, and each is imported when it is first used, so that a command which needs no torch starts at once.
"""

from pathlib import Path as _Path

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# In a checkout, trainers/, datasets/ and configs/ lie beside this package; a wheel puts them inside it.
if not (_Path(__file__).parent / "trainers").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
