"""Where messages go: notices and stages to standard output, and those and all detail to the run's log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from tqdm import tqdm

from fed.utils.errors import UserError

_logger = logging.getLogger("fed")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stdout)  # above any progress bar
        sys.stdout.flush()


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        raise  # a full disk ends the run with one line, where logging would print a traceback for every record


class Log:
    """Messages from before the run folder is known are kept, and open its log."""

    def __init__(self, console_level: int = logging.INFO) -> None:
        self._console = _Console(console_level)
        self._kept = MemoryHandler(capacity=1)  # with no target it holds on to every record

    @contextmanager
    def listening(self) -> Iterator[None]:
        if self._console in _logger.handlers:
            yield
            return
        level, propagate, disabled = _logger.level, _logger.propagate, _logger.manager.disable
        logging.disable(logging.NOTSET)  # importing Dassl silences every logger in the process
        _logger.setLevel(logging.DEBUG)
        _logger.propagate = False
        _logger.handlers += [self._console, self._kept]
        try:
            yield
        finally:
            _logger.removeHandler(self._console)
            _logger.removeHandler(self._kept)
            _logger.setLevel(level)
            _logger.propagate = propagate
            logging.disable(disabled)

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        file = _File(path, encoding="utf-8", errors="backslashreplace")
        self._kept.setTarget(file)
        try:
            self._kept.flush()
            yield
        finally:
            self._kept.setTarget(None)
            file.close()


@contextmanager
def ending_cleanly() -> Iterator[None]:
    """A mistake, a full disk or Ctrl-C ends the program with one line on standard error."""
    try:
        yield
    except UserError as error:
        _exit(f"error: {error}", 2)
    except OSError as error:
        if error.errno is None:
            raise
        _exit(f"error: {error}; mend that, then run the same command to carry on", 2)
    except KeyboardInterrupt:
        _exit("interrupted; run the same command to carry on", 130)


def _exit(message: str, status: int) -> None:
    print(f"fedprompt: {message}", file=sys.stderr)
    raise SystemExit(status)
