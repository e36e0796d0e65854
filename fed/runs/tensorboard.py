"""A run's course in TensorBoard, if that is installed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any


class Tracker:
    """Writes figures to TensorBoard. With no writer it does nothing."""

    def __init__(self, writer: Any = None) -> None:
        self._writer = writer

    def round(self, method: str, record: Mapping[str, Any]) -> None:
        figures = {name: record.get(name) for name in ("loss", "lr", "val_accuracy")}
        figures |= {f"logged {name}": value for name, value in record.get("logged", {}).items()}
        for name, value in figures.items():
            if self._writer and value is not None:
                self._writer.add_scalar(f"{name}/{method}", value, record["round"])

    def scores(self, rows: Mapping[str, Mapping[str, float]], split: str) -> None:
        for row, columns in rows.items() if self._writer else ():
            for column, accuracy in columns.items():
                self._writer.add_scalar(f"{split} {column}/{row}", accuracy, 0)


@contextmanager
def tracking(folder: Path) -> Iterator[Tracker]:
    """A tracker that writes TensorBoard events into `folder`, or does nothing if TensorBoard is not installed."""
    if not find_spec("tensorboard"):
        yield Tracker()
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder), flush_secs=10) as writer:
        yield Tracker(writer)
