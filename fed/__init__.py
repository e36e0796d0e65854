"""Federated prompt learning for CLIP, with adaptation at test time."""

from pathlib import Path as _Path

# In a checkout, trainers/, datasets/ and configs/ lie beside this package; a wheel puts them inside it.
if not (_Path(__file__).parent / "trainers").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))
