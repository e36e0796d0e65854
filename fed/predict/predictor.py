"""Labels for new images, from a run folder or an export."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from fed.clip.backbone import Backbone, load_backbone
from fed.clip.features import ImageFeatures
from fed.data.dataset import Datum
from fed.data.files import find_images
from fed.data.images import Picture, read_pictures
from fed.evaluation.scoring import Evaluator
from fed.federation.client import ClientSetup
from fed.predict.portable import PortableModel
from fed.runs.method import evaluator_of, optimisation_of
from fed.runs.stored import StoredRun
from fed.settings.config import checked
from fed.settings.registry import ADAPTER_REGISTRY
from fed.settings.values import node
from fed.testtime.adapter import Readings
from fed.testtime.hook import Hook
from fed.utils.errors import UserError
from fed.utils.files import cache_root
from fed.utils.limits import check_classes
from fed.utils.progress import progress
from fed.utils.tensor_files import under
from fed.utils.text import composed

Place = str | os.PathLike[str]

_IMAGES_AT_ONCE = 512
_CHANGEABLE = (
    "SEED",
    "USE_CUDA",
    "MODEL.PRECISION",
    "DATASET.TEMPLATE",
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.CHUNK",
    "DATALOADER.MEMORY_GB",
    "TTA.",
)


@dataclass(frozen=True)
class Prediction:
    image: Path
    top: tuple[tuple[str, float], ...]  # class names and their probabilities, the likeliest first

    @property
    def label(self) -> str:
        return self.top[0][0]


class Predictions(list[Prediction]):
    """In the order of the images, with what the adapter read from them as a whole, and any that were skipped."""

    def __init__(self, predictions: Iterable[Prediction], readings: Readings, skipped: list[Path]) -> None:
        super().__init__(predictions)
        self.readings, self.skipped = readings, skipped


class Predictor:
    """The global model of a run folder or an export, or the model of one `client`, named by its site or number.

    `backbone` says where the same weights now are. `settings` are config keys, such as TTA.VIEWS.
    """

    def __init__(
        self,
        source: Place,
        *,
        client: str | int = "",
        method: str = "",
        adapter: str = "",
        classes: Sequence[str] = (),
        backbone: Place = "",
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        source, changes = Path(source).expanduser(), checked(settings or {})
        if fixed := [key for key in changes if not key.startswith(_CHANGEABLE) or key == "TTA.METHODS"]:
            raise UserError(f"{fixed[0]} cannot be set for a prediction; only {', '.join(_CHANGEABLE)}* can")
        kind, names = adapter and ADAPTER_REGISTRY.require(adapter), _class_names(classes)
        run, portable = _open(source, method, str(client))
        self._cfg = cfg = portable.config(changes)
        clip = self._load(portable, os.fspath(backbone))
        self._model = model = portable.build(clip, cfg)
        self.portable = portable = portable.filled(run, model) if run else portable
        portable.check_fit(model, source)
        self._classes = portable.classes_for(names, cfg.DATASET.TEMPLATE)
        self._adapter, self._hooks = adapter, {adapter: Hook(kind, node(cfg, kind.config_node()))} if kind else {}
        if model.prompt(portable.own, self._classes) is None and adapter:
            raise UserError(f"{portable.method} has no single prompt for {adapter} to start from; drop the adapter")
        self._calibration = under(f"{adapter}/", portable.calibrations)
        if adapter and self._hooks[adapter].calibrates:
            self._require_calibration()

    @property
    def classes(self) -> tuple[str, ...]:
        return self._classes.names

    def predict(self, images: Place | Iterable[Place], *, top_k: int = 1, skip_unreadable: bool = False) -> Predictions:
        """`images` are files and folders. An adapter takes them as one stream, and starts anew at every call."""
        if top_k < 1:
            raise UserError(f"top-k is {top_k}; it must be at least 1")
        paths = image_files(images)
        read = read_pictures([Datum(str(path)) for path in paths], skip_unreadable, "pass --skip-unreadable")
        pictures = {path: picture for path, picture in zip(paths, read, strict=True) if picture}
        if not pictures:
            raise UserError("none of the images can be read; replace them")
        readings: Readings = {}
        tops: list[tuple[tuple[str, float], ...]] = []
        for probabilities in self._probabilities(list(pictures.values()), readings):
            # A stable sort breaks a tie as the evaluator's argmax does.
            values, labels = (part[:, :top_k].tolist() for part in probabilities.sort(descending=True, stable=True))
            for of_image in zip(labels, values, strict=True):
                tops.append(tuple((self.classes[label], value) for label, value in zip(*of_image, strict=True)))
        return Predictions(map(Prediction, pictures, tops), readings, [path for path in paths if path not in pictures])

    def _probabilities(self, pictures: list[Picture], readings: Readings) -> Iterator[Tensor]:
        """A few hundred rows at a time, so that memory does not grow with the images. An adapter needs them all."""
        portable, evaluator, features = self.portable, self._evaluator, self._evaluator.common.features
        if self._adapter:
            deployed = evaluator.deployed(portable.trained, portable.own, self._classes, self._calibration)
            probabilities, found = evaluator.alone(partial(evaluator.adapting, self._adapter, deployed, pictures))
            readings |= found
            yield probabilities
            return
        everything = features.batch(pictures)
        for first in progress("Predicting", "batch", range(0, len(pictures), _IMAGES_AT_ONCE), delay=2):
            some = pictures[first : first + _IMAGES_AT_ONCE]
            features.prepare(some, self._model.trainer.needs)
            yield self._model.logits(portable.own, self._classes, features.batch(some), everything).softmax(1)

    @cached_property
    def _evaluator(self) -> Evaluator:
        cfg, trainer = self._cfg, self._model.trainer
        features = ImageFeatures(trainer.clip, cache_root(), cfg.DATALOADER.NUM_WORKERS, cfg.SEED)
        features.keep_no_patches()
        common = ClientSetup(self._model, features, optimisation_of(cfg), cfg.SEED)
        lr = cfg.OPTIM.LR if trainer.options.LR < 0 else trainer.options.LR
        return evaluator_of(cfg, common, self._hooks, lr)

    def _require_calibration(self) -> None:
        needs = f"{self._adapter} needs what a client keeps of its training images"
        if not self.portable.client:
            raise UserError(f"{needs}; name one with --client")
        if not self._calibration:
            raise UserError(
                f"{needs}, which this run did not; repeat it into another folder with TTA.METHODS {self._adapter}, "
                "and with --model-dir so that nothing trains again"
            )
        if list(self.classes) != self.portable.classes:
            raise UserError(f"{needs}, which says nothing of other classes; drop --classes")

    def _load(self, portable: PortableModel, given: str) -> Backbone:
        cfg, name = self._cfg, given or portable.backbone
        if not given and Path(name).is_absolute() and not Path(name).exists():
            raise UserError(f"its backbone was at {name}, which is not there now; say where it is with --backbone")
        clip = load_backbone(name, cfg.USE_CUDA, cfg.MODEL.PRECISION, cfg.DATALOADER.MEMORY_GB)
        if clip.identity != portable.backbone_identity:
            raise UserError(
                f"the backbone {name} is not the one that {portable.method} was trained with: its weights, layers or "
                f"preprocessing differ; pass --backbone with a copy of what was then {portable.backbone}"
            )
        return clip


def image_files(images: Place | Iterable[Place]) -> list[Path]:
    """Each once, in the order given."""
    files = []
    for given in [images] if isinstance(images, str | os.PathLike) else images:
        path = Path(os.path.expanduser(given))  # noqa: PTH111  since Path's own fails on a name such as ~tmp.png
        if not path.exists():
            raise UserError(f"there is no {path}; give image files, or folders of them")
        files += find_images(path) if path.is_dir() else [path]
    if not files:
        raise UserError("found no image to label; give image files, or folders of them")
    return list(dict.fromkeys(files))


def _open(source: Path, method: str, client: str) -> tuple[StoredRun | None, PortableModel]:
    if not source.exists():
        raise UserError(f"there is no {source}; give a run folder, or a file that `fedprompt export` wrote")
    if source.is_dir():
        run = StoredRun(source)
        return run, PortableModel.outline(run, method, client)
    if client or method:
        raise UserError(f"{source} holds one model; choose the client and the method when you export it")
    return None, PortableModel.read(source)


def _class_names(given: Sequence[str]) -> list[str]:
    if isinstance(given, str):
        raise UserError(f"the classes are one text, {given!r}; give a list of names")
    names = list(dict.fromkeys(composed(name).replace("_", " ").strip() for name in given))
    check_classes(len(names), "the list of classes")
    if names and (len(names) < 2 or "" in names):
        raise UserError(f"the classes are {names}; give two or more names, none of them empty")
    return names
