"""Zero-shot CLIP (Radford et al. 2021)."""

from fed import TRAINER_REGISTRY, Classes, Prompt, Trainer

__all__ = ["ZeroshotCLIP"]


@TRAINER_REGISTRY.register()
class ZeroshotCLIP(Trainer):
    """The dataset's hand-written prompt, with no training."""

    mode = "centralised"

    def prompt(self, classes: Classes) -> Prompt:
        return self.clip.text.from_template(classes.template, classes.names)
