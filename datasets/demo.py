"""The demonstration: real images and a real, tiny CLIP, with no download."""

from pathlib import Path

from yacs.config import CfgNode

from fed import DATASET_REGISTRY
from fed.utils.files import build_folder, cache_root

from .image_folder import ImageFolder


@DATASET_REGISTRY.register()
class Demo(ImageFolder):
    """Handwritten digits in ten hues, with a tiny CLIP trained on the spot. Needs no download."""

    is_own_data = False
    preset = {
        "MODEL.BACKBONE.NAME": "",  # use the demo's backbone, even if a trainer's preset names another
        "FED.NUM_CLIENTS": 10,
        "FED.ROUNDS": 10,
        "OPTIM.MAX_EPOCH": 10,
        "TTA.VIEWS": 8,
    }

    def __init__(self, cfg: CfgNode) -> None:
        self.read(build_folder(_home() / "demo", _write_images))
        benchmark = "fedcsap.sh all" if cfg.PROTOCOL == "base2new" else "cote.sh cifar100"
        self.note = (
            "This is a demonstration on painted digits, and says nothing about CLIP's accuracy. "
            f"The real benchmark is: bash scripts/{benchmark} 1"
        )

    @property
    def default_backbone(self) -> str:  # type: ignore[override]
        return str(build_folder(_home() / "tiny-clip", _write_backbone))


def _home() -> Path:
    return cache_root() / "demo-1"  # raise the number when the images or the model change


# These import late because scikit-learn takes seconds to load, which every other command would pay for.
def _write_images(folder: Path) -> None:
    from fed.datasets.demo_parts.digits import write_images

    write_images(folder)


def _write_backbone(folder: Path) -> None:
    from fed.datasets.demo_parts.tiny_clip import write_backbone

    write_backbone(folder)
