"""The contract tests. `from fed.testing import TestContract` in a pytest file runs them on all that you register."""

import pytest as _pytest

_pytest.register_assert_rewrite(*(f"{__name__}.{kind}" for kind in ("trainers", "adapters", "datasets", "tiny")))

from fed.testing.adapters import AdapterContract as _AdapterContract  # noqa: E402
from fed.testing.contract import enrolled as _enrolled  # noqa: E402
from fed.testing.datasets import DatasetContract as _DatasetContract  # noqa: E402
from fed.testing.trainers import TrainerContract as _TrainerContract  # noqa: E402

__all__ = ["TestContract"]


class TestContract(_TrainerContract, _AdapterContract, _DatasetContract):
    def test_something_is_enrolled(self) -> None:
        assert any(_enrolled(ours=False).values()), "import the file that registers your class, here or in conftest.py"
