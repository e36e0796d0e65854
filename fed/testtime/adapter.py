"""What a test-time method defines. In shapes, N counts images and C classes, and E is the width of a feature."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from torch import Tensor
from yacs.config import CfgNode

from fed.settings.options import HasOptions
from fed.testtime.deployed import Deployed
from fed.testtime.stream import Stream
from fed.utils.tensor_files import Tensors

Readings = Mapping[str, float | str | None]  # what an adapter reports about a stream, for results.json


class Adapter(HasOptions):
    """A test-time method, which classifies a stream of images without their labels.

    A subclass defines `predict`. A new adapter is made for every call of a hook, so nothing carries over to the next.

    Args:
        options: the values of this adapter's config keys.

    Attributes:
        steps_in_cohorts: set it to let several clients take turns at each `Tuner.step`, and share its call of the
            text tower.
        switched_off: set it to the values of its options under which it predicts as the local model does, if there
            are any. A contract test checks them.
    """

    config_section = "TTA"
    steps_in_cohorts = False
    switched_off: ClassVar[dict[str, Any] | None] = None

    def __init__(self, options: CfgNode) -> None:
        self.options = options

    @property
    def needs(self) -> Collection[str] | None:
        """Which of "global", "class_features" and "prompt" it asks of a trainer. A plain attribute will do too.

        With None, a trial on a few images finds out, if the trainer lacks one of them.
        """
        return None

    def why_idle(self, model: Deployed, images: int) -> str:
        """Why a stream this long would come out unadapted, with the cure; or "". A prediction is then refused."""
        return ""

    def calibrate(self, model: Deployed, features: Tensor, labels: Tensor) -> Tensors:
        """Optionally, compute tensors from the client's training images, which `predict` gets as `model.calibration`.

        They are saved on the client, and never uploaded.

        Args:
            model: the client's models. `model.logits(model.training_images)` scores those images.
            features: the training images' unit features, [N, E].
            labels: their classes, [N].
        """
        return {}

    def share(self, model: Deployed, stream: Stream) -> Tensors:
        """Optionally, tensors from this stream to upload before any client predicts.

        The clients' first streams share only with each other, then their second streams, and so on. Sharing works only
        in a simulation, on the clients' own streams, and without noise.
        """
        raise NotImplementedError

    def combine(self, client: str, shares: Mapping[str, Tensors]) -> Tensors:
        """On the server: the tensors that this client's `predict` gets as `model.received`.

        Args:
            client: the name of the client that they go to.
            shares: what `share` returned on each client, this one included, in an order that the seed fixes.
        """
        raise NotImplementedError

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        """Return class probabilities, [N, C], and any readings to record. Gradients are off unless it enables them.

        The `Readings` are a dict of numbers or texts for results.json. One that is not finite is stored as missing.

        Args:
            model: the client's models, which must be left unchanged.
            stream: the N images to classify.
        """
        raise NotImplementedError
