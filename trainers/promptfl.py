"""PromptFL (Guo et al. 2023)."""

from fed import TRAINER_REGISTRY

from .coop import CoOp

__all__ = ["PromptFL"]


@TRAINER_REGISTRY.register()
class PromptFL(CoOp):
    """CoOp under FedAvg. With FED.FINETUNE_EPOCHS, each client then tunes its own copy: PromptFL+FT."""

    mode = "federated"
    defaults = {}  # CoOp's, under TRAINER.PROMPTFL, since a CoOp checkout owns TRAINER.COOP
