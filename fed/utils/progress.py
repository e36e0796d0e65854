"""Progress bars, drawn only on a terminal so that no log file holds one."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(description: str, unit: str, steps: Iterable[Any] | None = None, **counts: float | None) -> "tqdm[Any]":
    """A bar with the time left. `counts` are tqdm's `total`, `initial`, `delay` and `disable`."""
    options: dict[str, Any] = {"disable": None, "leave": False, "dynamic_ncols": True, **counts}
    return tqdm(steps, desc=description, unit=unit, **options)
