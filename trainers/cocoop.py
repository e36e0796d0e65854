"""CoCoOp (Zhou et al. 2022, "Conditional Prompt Learning for Vision-Language Models")."""

from collections import OrderedDict

from torch import Tensor, nn

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt
from fed.trainers.common import ContextTrainer, FederatedBaseline, class_texts, initial_context

__all__ = ["CoCoOp", "FedCoCoOp"]


@TRAINER_REGISTRY.register()
class CoCoOp(ContextTrainer):
    """A context that a small network shifts for each image."""

    mode = "centralised"
    prompts_per_image = True
    coop_equivalent = "CoCoOp"
    defaults = {
        "N_CTX": Option(16, at_least=1, at_most=1000, help="context tokens, drawn from N(0, 0.02²)"),
        "CTX_INIT": Option(
            "",
            yields_to="N_CTX",
            help='words that the context starts from. Their tokens set its length. CoCoOp\'s preset has "a photo of a"',
        ),
    }

    def build(self) -> None:
        self.ctx = initial_context(self.clip, self.options.N_CTX, self.options.CTX_INIT)
        width = self.clip.feature_width
        hidden = max(1, width // 16)
        self.meta_net = nn.Sequential(  # under the names that CoCoOp's checkpoints use
            OrderedDict(
                linear1=nn.Linear(width, hidden), relu=nn.ReLU(), linear2=nn.Linear(hidden, self.clip.text.width)
            )
        )

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        contexts = self.ctx + self.meta_net(batch.features)[:, None]  # [N, M, D]: a context for each image
        return self.clip.logits(batch.features[:, None], Prompt(contexts, class_texts(classes)))[:, 0]


@TRAINER_REGISTRY.register()
class FedCoCoOp(FederatedBaseline, CoCoOp):
    """CoCoOp with four tokens; the server averages the context and the network.

    FedTPG's release does not include it, so this is the plain method under FedTPG's setting.
    """

    defaults = {"N_CTX": Option(4, at_least=1, at_most=1000)}
