"""The contract tests. `from fed.testing import TestContract` in a pytest file runs them on the classes you register."""

import pytest as _pytest

_pytest.register_assert_rewrite(
    *(f"{__name__}.{kind}" for kind in ("trainers", "adapters", "datasets", "servers", "tiny"))
)

from fed.testing.adapters import AdapterContract as _AdapterContract  # noqa: E402
from fed.testing.contract import enrolled as _enrolled  # noqa: E402
from fed.testing.datasets import DatasetContract as _DatasetContract  # noqa: E402
from fed.testing.servers import ServerContract as _ServerContract  # noqa: E402
from fed.testing.trainers import TrainerContract as _TrainerContract  # noqa: E402

__all__ = ["TestContract"]


class TestContract(_TrainerContract, _AdapterContract, _DatasetContract, _ServerContract):
    """Tests every class that you have registered, on a tiny random CLIP and generated images.

    Import it into a pytest file, after the module that registers your classes:

        import my_methods
        from fed.testing import TestContract

    Each test runs once for each class, with its name as the test's id, so `pytest -k MyTrainer` picks one class.
    The built-in classes are left out. All classes run with their default options.

    - A trainer's loss falls while CLIP stays frozen. No prediction depends on the rest of its batch, and the
      gradients of a batch's chunks add up to the batch's. Saving, loading and resuming change nothing. One client
      with all the data equals centralised training. No personal tensor is uploaded. Its global model is the same on
      every client, its class features have unit length, and any sums add up.
    - An adapter can reach no test label, leaves the prompts and CLIP unchanged, and carries nothing from one stream
      to the next. It follows a trainer's own logits, and when switched off it predicts as the trainer does.
    - A server rule resumes to the unbroken result, and works on clipped updates or is refused by name.
    - A dataset's training and test splits share no image and do not depend on the seed. Every label has one name and
      a training image, and a run scores all test images. The dataset is read from the folder that `DATA` names.
    """

    def test_something_is_enrolled(self) -> None:
        assert any(_enrolled(ours=False).values()), "import the file that registers your class, here or in conftest.py"
