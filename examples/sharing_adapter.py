"""An adapter whose clients share something at test time.

fedprompt train --import examples/sharing_adapter.py --trainer PromptFL --dataset demo TTA.METHODS Prototypes
"""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream


@ADAPTER_REGISTRY.register()
class Prototypes(Adapter):
    """Clients pool the features of the test images that they take for each class, and score by those too."""

    defaults = {"WEIGHT": Option(0.2, at_least=0, help="the weight of the cosines to the pooled prototypes")}
    needs = ()
    switched_off = {"WEIGHT": 0.0}

    def share(self, model: Deployed, stream: Stream) -> dict[str, Tensor]:
        return {"sums": model.logits(stream).softmax(1).T @ stream.features}

    def combine(self, client: str, shares: Mapping[str, dict[str, Tensor]]) -> dict[str, Tensor]:
        return {"prototypes": F.normalize(sum(share["sums"] for share in shares.values()), dim=1)}

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        cosines = stream.features @ model.received["prototypes"].T
        return (model.logits(stream) + self.options.WEIGHT * model.clip.logit_scale * cosines).softmax(1), {}
