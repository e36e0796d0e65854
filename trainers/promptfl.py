"""PromptFL (Guo et al. 2023)."""

from fed import TRAINER_REGISTRY

from .coop import CoOp

__all__ = ["PromptFL"]


@TRAINER_REGISTRY.register()
class PromptFL(CoOp):
    """CoOp under FedAvg. With FED.FINETUNE_EPOCHS, each client then tunes its own copy: PromptFL+FT."""

    mode = "federated"
    # This gives it CoOp's keys under TRAINER.PROMPTFL. In a CoOp checkout, TRAINER.COOP belongs to the checkout.
    defaults = {}
