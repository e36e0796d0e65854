"""Progress: a bar on a terminal, and elsewhere a plain line now and then, so that no log file holds a bar."""

import logging
import math
import sys
from collections.abc import Iterable
from io import StringIO
from typing import Any, cast

from tqdm import tqdm

log = logging.getLogger(__name__)

FIRST_LINE_SECONDS, LINE_SECONDS = 5, 30


class _Lines(tqdm):
    """Logs a line once the work has taken a few seconds, and then one at every longer interval.

    Work that is a part of other work, such as one client's, logs only if no line of any kind has come for that long.
    """

    monitor_interval = 0
    _last_of_any = _last = -math.inf

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        now = self.start_t + self.format_dict["elapsed"] if msg is None else -math.inf  # tqdm passes "" to clear a bar
        if now - (_Lines._last_of_any if self.pos else self._last) >= LINE_SECONDS:
            _Lines._last_of_any = self._last = now
            log.info(str(self))
        return False


def progress(description: str, unit: str, steps: Iterable[Any] | None = None, **counts: float | None) -> "tqdm[Any]":
    """A bar with the time left. `counts` are tqdm's `total`, `initial`, `delay` and `disable`."""
    options: dict[str, Any] = {"desc": description, "unit": unit, "leave": False, **counts}
    if sys.stderr.isatty():
        return tqdm(steps, dynamic_ncols=True, **options)
    # With a file of its own, tqdm does not redraw it around other output.
    line = "{desc}: {unit} {n_fmt} of {total_fmt}, {remaining} left"
    options |= {"delay": FIRST_LINE_SECONDS, "miniters": 1, "disable": bool(options.get("disable"))}
    return _Lines(iterable=cast(Any, steps), bar_format=line, file=StringIO(), **options)
