"""The contract tests for the three classes beside this file: pytest examples"""

from pathlib import Path
from runpy import run_path

from fed.testing import TestContract  # noqa: F401

for file in ("shifted_trainer.py", "mean_adapter.py", "digits_dataset.py"):
    run_path(str(Path(__file__).with_name(file)))  # or import them, where they are on the path
