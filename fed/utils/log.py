"""Where messages go: notices and stages to standard output, and everything to the run's log file."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from tqdm.contrib import DummyTqdmFile

_logger = logging.getLogger("fed")
_listening: list[logging.Handler] = []  # those of the runs that are open now
_taken_over = ExitStack()  # restores the program's logging settings when the last run closes


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        raise  # a full disk then ends the run with one line, where logging would print a traceback for every record


class Log:
    """The messages of one run. Those from before its folder is known are kept, and start its log file."""

    def __init__(self, console_level: int = logging.INFO) -> None:
        self._console_level = console_level
        self._kept = MemoryHandler(capacity=1)  # with no target it holds on to every record

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Print the messages of this block above any progress bar, and keep them for the file."""
        if self._kept in _logger.handlers:
            yield
            return
        console = logging.StreamHandler(DummyTqdmFile(sys.stdout))
        console.setLevel(self._console_level)
        with _own_logger([console, self._kept]):
            yield

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Append the kept messages to this file, and then those of this block."""
        file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
        self._kept.setTarget(file)
        try:
            self._kept.flush()
            yield
        finally:
            self._kept.setTarget(None)
            file.close()


@contextmanager
def silenced() -> Iterator[None]:
    """Drop the messages of this block, which repeats work whose messages the user sees anyway."""
    handlers, propagates = _logger.handlers, _logger.propagate
    _logger.handlers, _logger.propagate = [logging.NullHandler()], False
    try:
        yield
    finally:
        _logger.handlers, _logger.propagate = handlers, propagates


@contextmanager
def _own_logger(handlers: list[logging.Handler]) -> Iterator[None]:
    """Send our messages to these handlers. Blocks may end in any order, as when runs overlap in one process."""
    if not _listening:
        _taken_over.enter_context(_independent_of_the_program())
    _listening.extend(handlers)
    _logger.handlers = [*_logger.handlers, *handlers]
    try:
        yield
    finally:
        _logger.handlers = [handler for handler in _logger.handlers if handler not in handlers]
        _listening[:] = [handler for handler in _listening if handler not in handlers]
        if not _listening:
            _taken_over.close()


@contextmanager
def _independent_of_the_program() -> Iterator[None]:
    """Let all our messages through, whatever the surrounding program has done to logging."""
    before = _logger.propagate, logging.raiseExceptions
    level, disabled = _logger.level, _logger.manager.disable
    logging.disable(logging.NOTSET)  # importing Dassl silences every logger in the process
    _logger.propagate = False
    logging.raiseExceptions = False  # a closed terminal must not end a run, or print a traceback for every message
    _logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        _logger.propagate, logging.raiseExceptions = before
        _logger.setLevel(level)
        logging.disable(disabled)
