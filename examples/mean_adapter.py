"""An adapter of your own.

bash scripts/cote.sh demo 1 --import examples/mean_adapter.py TTA.METHODS COTE,Mean TTA.MEAN.LOCAL 0.7
"""

from torch import Tensor

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Stream


@ADAPTER_REGISTRY.register()
class Mean(Adapter):
    """A weighted mean of the global and the local prompt's probabilities."""

    # The key TTA.MEAN.LOCAL.
    defaults = {"LOCAL": Option(0.5, at_least=0, at_most=1, help="the weight of the local prompt")}

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, dict[str, float | str]]:
        shared = model.clip.logits(stream.features, model.global_prompt).softmax(1)
        own = model.clip.logits(stream.features, model.local_prompt).softmax(1)
        readings: dict[str, float | str] = {"disagreement": (shared - own).abs().sum(1).mean().item()}
        return shared.lerp(own, self.options.LOCAL), readings
