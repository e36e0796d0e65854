"""Zero-shot CLIP (Radford et al. 2021)."""

from torch import Tensor

from fed import TRAINER_REGISTRY, Classes, Option, Prompt, Trainer

__all__ = ["ZeroshotCLIP", "ZeroshotCLIP2"]


@TRAINER_REGISTRY.register()
class ZeroshotCLIP(Trainer):
    """The dataset's hand-written prompt, or the mean of its list of them, with no training."""

    mode = "centralised"

    def prompt(self, classes: Classes) -> Prompt:
        return self.clip.text.from_template(self._templates(classes), classes.names)

    def features_of_classes(self, classes: Classes) -> Tensor:
        return self.clip.text.frozen(self._templates(classes), classes.names)

    def _templates(self, classes: Classes) -> list[str]:
        return [classes.template]


@TRAINER_REGISTRY.register()
class ZeroshotCLIP2(ZeroshotCLIP):
    """CoOp's prompt ensemble: the dataset's template, and the seven that OpenAI selected for ImageNet.

    It cannot tell which dataset it is on. To match CoOp's figure for ImageNet, set `OWN_TEMPLATE False`.
    """

    defaults = {
        "TEMPLATES": Option("openai7", lists_templates=True, help="a [list](baselines.md#lists-of-templates) of them"),
        "OWN_TEMPLATE": Option(True, help="add the dataset's template. CoOp's code does, except on ImageNet itself"),
    }

    def _templates(self, classes: Classes) -> list[str]:
        return [classes.template] * self.options.OWN_TEMPLATE + [self.options.TEMPLATES]
