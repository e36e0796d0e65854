"""Names for run folders, cache entries and seeds."""

import hashlib
import json


def digest(*parts: object) -> str:
    """A stable 128-bit name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def content_hash(content: bytes) -> str:
    """A 128-bit name for these bytes."""
    return hashlib.sha256(content).hexdigest()[:32]
