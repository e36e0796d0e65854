"""COTE (Zhu et al., "Controllable Federated Prompt Learning at Test Time"), from training to adaptation."""

from fed import TRAINER_REGISTRY

from .promptfl import PromptFL

__all__ = ["COTE"]


@TRAINER_REGISTRY.register()
class COTE(PromptFL):
    """PromptFL for the global prompt, fine-tuning for the local ones, then the COTE adapter."""

    trains_as = "PromptFL"
    preset = {"FED.FINETUNE_EPOCHS": 5, "TTA.METHODS": "COTE", "TRAINER.ROWS": "ZeroshotCLIP,COTE"}
