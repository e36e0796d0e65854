"""CoOp (Zhou et al. 2022, "Learning to Prompt for Vision-Language Models")."""

import torch
from torch import Tensor, nn

from fed import TRAINER_REGISTRY, Classes, Option, Prompt, UserError
from fed.trainers.common import ContextTrainer, FederatedBaseline, class_texts, initial_context

__all__ = ["CoOp", "FedCoOp"]


@TRAINER_REGISTRY.register()
class CoOp(ContextTrainer):
    """One learned context in front of every class name.

    A context for each class, or a class name in the middle or in front, shares less of the text tower's work and so
    gains less speed.
    """

    mode = "centralised"
    coop_equivalent = "CoOp"
    stacks_clients = True
    defaults = {
        "N_CTX": Option(16, at_least=1, at_most=1000, help="context tokens, drawn from N(0, 0.02²)"),
        "CTX_INIT": Option(
            "",
            yields_to="N_CTX",
            help="words that the context starts from. Their tokens set its length, and `CSC` is then off",
        ),
        "CSC": Option(False, help="learn a context for each class name. Such a model cannot score new classes"),
        "CLASS_TOKEN_POSITION": Option(
            "end", choices=("end", "middle", "front"), help="where the class name stands in the context"
        ),
    }

    def build(self) -> None:
        options = self.options
        if options.CSC and not options.CTX_INIT:
            self.ctx = nn.Parameter(0.02 * torch.randn(len(self.classnames), options.N_CTX, self.clip.text.width))
        else:
            self.ctx = initial_context(self.clip, options.N_CTX, options.CTX_INIT)

    def prompt(self, classes: Classes) -> Prompt:
        per_class = self.ctx.ndim == 3  # [C, M, D], under CSC
        name_at = {"end": None, "middle": self.ctx.shape[-2] // 2, "front": 0}[self.options.CLASS_TOKEN_POSITION]
        context = self._contexts_of(classes) if per_class else self.ctx
        return Prompt(context, class_texts(classes), per_class=per_class, name_at=name_at)

    def _contexts_of(self, classes: Classes) -> Tensor:
        """The contexts of these classes, [C, M, D], picked by name from those of all trained classes."""
        if classes.names == self.classnames:  # no look-up by name here, since ImageNet has some names twice
            return self.ctx
        rows = {name: row for row, name in enumerate(self.classnames)}
        if untrained := [name for name in classes.names if name not in rows]:
            raise UserError(
                f"per-class contexts cannot score the class {untrained[0]!r}, which no client trains on; "
                f"set {self.config_node()}.CSC False"
            )
        return self.ctx[[rows[name] for name in classes.names]]


@TRAINER_REGISTRY.register()
class FedCoOp(FederatedBaseline, CoOp):
    """CoOp with four tokens, averaged by the server."""

    defaults = {"N_CTX": Option(4, at_least=1, at_most=1000)}
