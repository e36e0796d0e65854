"""An adapter of your own. It needs only logits, so it follows any trainer that has a global model.

fedprompt train --import examples/mean_adapter.py --trainer COTE --dataset demo TTA.METHODS Mean TTA.MEAN.LOCAL 0.7
"""

from torch import Tensor

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream


@ADAPTER_REGISTRY.register()
class Mean(Adapter):
    """A weighted mean of the global and the local model's probabilities."""

    # The key TTA.MEAN.LOCAL.
    defaults = {"LOCAL": Option(0.5, at_least=0, at_most=1, help="the weight of the local model")}
    needs = ("global",)
    switched_off = {"LOCAL": 1.0}

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        shared, own = model.logits(stream, "global").softmax(1), model.logits(stream, "local").softmax(1)
        return shared.lerp(own, self.options.LOCAL), {"disagreement": (shared - own).abs().sum(1).mean().item()}
