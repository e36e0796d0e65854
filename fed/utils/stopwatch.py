"""The seconds that each stage of a run takes."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Stopwatch:
    """Records wall-clock time in `seconds`, by stage name. A stage that is timed twice keeps only the later time."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def timing(self, stage: str, announcement: str = "") -> Iterator[None]:
        if announcement:
            log.info(announcement)
        started = time.perf_counter()
        yield
        self.seconds[stage] = round(time.perf_counter() - started, 2)
