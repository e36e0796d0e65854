"""Labels for new images, from a run folder or an export."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from fed.clip.features import ImageFeatures
from fed.data.images import Picture
from fed.evaluation.confidence import images_needed, within_range
from fed.evaluation.drift import FEWEST_IN_A_BATCH, Drift, DriftMeter
from fed.evaluation.safeguards import USUAL_KEEP
from fed.evaluation.scoring import Evaluator
from fed.federation.client import ClientSetup
from fed.predict.inputs import Images, Name, Place, read_images
from fed.predict.model import LoadedModel
from fed.runs.lineup import hook_of
from fed.runs.parts import evaluator_of, optimisation_of
from fed.settings.config import checked
from fed.settings.keys import engine_keys
from fed.settings.options import Stage
from fed.settings.registry import ADAPTER_REGISTRY
from fed.settings.stages import stage_of
from fed.settings.values import Values
from fed.testtime.adapter import Readings
from fed.testtime.deployed import Deployed
from fed.testtime.hook import Hook
from fed.utils.errors import UserError
from fed.utils.files import cache_root
from fed.utils.limits import check_classes
from fed.utils.progress import progress
from fed.utils.tensor_files import Tensors, under
from fed.utils.text import composed

IMAGES_AT_ONCE = 512
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes of one image.

    Attributes:
        image: its file, or for an image in memory its position among the items given.
        top: class names and their probabilities, the likeliest first.
        label: the likeliest class, or "unknown" if the predictor was asked to say so.
        familiarity: how much it looks like one of the classes. None if the model has no threshold.
        is_unknown: whether that is below the threshold.
    """

    image: Name
    top: tuple[tuple[str, float], ...]
    label: str
    familiarity: float | None = None
    is_unknown: bool | None = None


class Predictions(list[Prediction]):
    """A `Prediction` for each image, in order.

    Attributes:
        readings: what the adapter measured on the images as a whole, such as COTE's route.
        skipped: the images that could not be read.
        drift: how the images differ from those of training. None with under 20, or if the model has no reference.
    """

    def __init__(
        self, predictions: Iterable[Prediction], readings: Readings, skipped: list[Name], drift: Drift | None = None
    ) -> None:
        super().__init__(predictions)
        self.readings, self.skipped, self.drift = readings, skipped, drift


class Predictor:
    """Labels images with a trained model. A mistake raises `UserError`.

    Args:
        source: a finished run's folder, or a file that `fedprompt export` wrote.
        client: a site's name or a client's number, for its own model in place of the global one.
        method: which method, if the run trained several.
        adapter: the name of an adapter to apply to the images of each call.
        classes: other class names to choose among.
        backbone: where the run's CLIP weights are now, if they have moved.
        settings: config values for the prediction, such as TTA.VIEWS.
        cache: whether to read and fill the feature cache, for images that will be met again.
        unknown: give the label "unknown" to an image that looks like none of the classes.
        keep: the share of the known classes' images that the threshold keeps; 0.95 by default.

    Attributes:
        temperature: what divides the logits. It is 1 if the model has none, and with an adapter or other classes.
        threshold: an image of lower familiarity looks like none of the classes. None if the model has none.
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
        cache: bool = False,
        unknown: bool = False,
        keep: float | None = None,
    ) -> None:
        if keep is not None and not (isinstance(keep, Real) and 0 < keep < 1):
            raise UserError(f"keep is {keep!r}; give a share above 0 and below 1, such as {USUAL_KEEP}")
        changes, names = _checked_changes(settings or {}), _class_names(classes)
        if adapter:
            ADAPTER_REGISTRY.require(adapter)
        model = LoadedModel.load(
            Path(source).expanduser(), method=method, client=str(client), backbone=os.fspath(backbone), changes=changes
        )
        self._cfg, self._pool, self._portable = model.cfg, model.pool, model.portable
        # Patch tokens are too large to store without a check of the disk.
        self._cache = cache_root() if cache and "patches" not in self._pool.trainer.needs else None
        self._classes = self._portable.classes_for(names, self._cfg.DATASET.TEMPLATE)
        self._adapter, self._hooks = adapter, {adapter: hook_of(self._cfg, adapter)} if adapter else {}
        if adapter:
            self._deployed = self._deploy(self._hooks[adapter])
        own = self._portable.classes_for([], "")
        self._is_as_fitted = (set(own.names), own.template) == (set(self.classes), self._classes.template)
        self._safeguards, self._says_unknown = model.safeguards, unknown
        confidence, share = self._safeguards.confidence, float(keep or USUAL_KEEP)
        self.temperature = model.temperature if self._is_as_fitted and not adapter else 1.0
        self.threshold = confidence.threshold(share) if confidence and self._is_as_fitted else None
        if (unknown or keep) and self.threshold is None:
            raise UserError(
                f"{self._portable.whose()}, has no threshold for {UNKNOWN}, {self._why_no_threshold(share)}"
            )
        if unknown and UNKNOWN in map(str.lower, self.classes):
            raise UserError(f"the model has a class called {UNKNOWN}; drop --unknown, and read the column of that name")

    def __str__(self) -> str:
        return f"{self._portable.whose()}, {f'adapted by {self._adapter}' if self._adapter else 'with no adapter'}"

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that it chooses among."""
        return self._classes.names

    def predict(self, images: Images, *, top_k: int = 1, skip_unreadable: bool = False) -> Predictions:
        """Label images. An adapter takes them as one stream, and starts anew at every call.

        Args:
            images: one or several of: a file, a folder that is searched at any depth, a PIL image, a uint8 RGB array
                [H, W, 3] or [H, W, 4] or a batch of those, a grey array [H, W], and the bytes of an image file.
            top_k: how many classes to give for each image.
            skip_unreadable: leave out a damaged image, in place of raising an error.
        """
        if top_k < 1:
            raise UserError(f"top-k is {top_k}; it must be at least 1")
        read = read_images(images, skip_unreadable)
        pictures = {name: picture for name, picture in read.items() if picture}
        readings: dict[str, float | str | None] = {}
        reference, names, found = self._safeguards.reference, iter(pictures), list[Prediction]()
        meter = (
            DriftMeter(reference, self._portable.classes) if reference and len(pictures) >= FEWEST_IN_A_BATCH else None
        )
        for probabilities, familiarities in self._scores(list(pictures.values()), readings, meter):
            # A stable sort breaks a tie as the evaluator's argmax does.
            values, labels = (part[:, :top_k].tolist() for part in probabilities.sort(descending=True, stable=True))
            for *of_image, familiarity in zip(labels, values, familiarities, strict=True):
                top = tuple((self.classes[label], value) for label, value in zip(*of_image, strict=True))
                found.append(self._prediction(next(names), top, familiarity))
        return Predictions(
            found, readings, [name for name in read if name not in pictures], meter.result() if meter else None
        )

    def _prediction(self, image: Name, top: tuple[tuple[str, float], ...], familiarity: float | None) -> Prediction:
        if self.threshold is None or familiarity is None:
            return Prediction(image, top, top[0][0])
        is_unknown = familiarity < self.threshold
        return Prediction(
            image, top, UNKNOWN if is_unknown and self._says_unknown else top[0][0], familiarity, is_unknown
        )

    def _scores(
        self, pictures: list[Picture], readings: dict[str, Any], meter: DriftMeter | None
    ) -> Iterator[tuple[Tensor, Sequence[float | None]]]:
        """Probabilities and familiarities, for a few hundred images at a time so that memory does not grow with them.

        Familiarity and drift are measured before any adapter, as they were fitted.
        """
        pool, own, features = self._pool, self._portable.own, self._evaluator.setup.features
        features.forget()
        adapted = self._adapted(pictures, readings) if self._adapter else None
        everything = features.batch(pictures)
        for first in progress("Predicting", "batch", range(0, len(pictures), IMAGES_AT_ONCE), delay=2):
            some = pictures[first : first + IMAGES_AT_ONCE]
            if adapted is None:
                features.forget()
                features.prepare(some, pool.trainer.needs)
            batch = features.batch(some)
            if meter:
                meter.add(batch.features)
            familiarities: Sequence[float | None] = [None] * len(some)
            if self.threshold is not None:
                logits, familiarity = pool.logits_and_familiarity(own, self._classes, batch, everything)
                familiarities = within_range(familiarity).tolist()
            elif adapted is None:
                logits = pool.logits(own, self._classes, batch, everything)
            if adapted is None:
                yield (logits / self.temperature).softmax(1), familiarities
            else:
                yield adapted[first : first + IMAGES_AT_ONCE], familiarities

    def _adapted(self, pictures: list[Picture], readings: dict[str, Any]) -> Tensor:
        evaluator = self._evaluator
        piece = min(len(pictures), evaluator.stream_length or len(pictures))
        if why := self._hooks[self._adapter].why_idle(self._deployed, piece):
            raise UserError(f"{self._adapter} would leave these {piece:,} images unadapted, since {why}")
        evaluator.setup.features.prepare(pictures, self._pool.trainer.needs)
        probabilities, found = evaluator.adapt(self._adapter, self._deployed, pictures)
        readings |= found
        return probabilities

    def _why_no_threshold(self, keep: float) -> str:
        confidence, needed = self._safeguards.confidence, f"{images_needed(keep):,}"
        if confidence and not self._is_as_fitted:
            return "since it was fitted for its own classes and template; drop --classes and DATASET.TEMPLATE"
        if confidence:
            return (
                f"since keeping {100 * keep:g}% takes {needed} validation images, and it had {confidence.images:,}; "
                "train with more, or lower --keep"
            )
        if self._safeguards.reference:
            return f"since it had no validation images; train with {needed} or more, in a val folder"
        return (
            "since its run fitted none, or kept them at the clients, as under noise; name a --client of the run "
            "folder, or repeat a run without noise into another folder, with --model-dir and FED.SAFEGUARDS pooled"
        )

    @cached_property
    def _evaluator(self) -> Evaluator:
        # By default no cache on disk: a service meets each image once, and would fill it.
        features = ImageFeatures(self._pool.trainer.clip, self._cache, self._cfg.DATALOADER.NUM_WORKERS, self._cfg.SEED)
        setup = ClientSetup(self._pool, features, optimisation_of(self._cfg), self._cfg.SEED)
        return evaluator_of(self._cfg, setup, self._hooks, self._portable.method)

    def _deploy(self, hook: Hook) -> Deployed:
        """What the adapter is given. Raises UserError if it cannot follow this model."""
        portable, device = self._portable, self._pool.trainer.clip.device
        if hook.shares:
            raise UserError(
                f"{hook.name} needs the other clients' streams, so it cannot predict alone; drop the adapter"
            )
        model = self._evaluator.deployed(portable.global_state(self._pool, self._classes), portable.own, self._classes)
        hook.require(portable.method, model.lacking())
        calibration = under(f"{hook.name}/", portable.calibrations)
        if hook.calibrates:
            self._require_calibration(calibration)
        return replace(model, calibration={name: tensor.to(device) for name, tensor in calibration.items()})

    def _require_calibration(self, calibration: Tensors) -> None:
        needs = f"{self._adapter} needs what a client keeps of its training images"
        if not self._portable.client:
            raise UserError(f"{needs}; name one with --client")
        if not calibration:
            raise UserError(
                f"{needs}, which this run did not; repeat it into another folder with TTA.METHODS {self._adapter}, "
                "and with --model-dir so that nothing trains again"
            )
        if list(self.classes) != self._portable.classes:
            raise UserError(f"{needs}, which says nothing of other classes; drop --classes")


def _checked_changes(settings: Mapping[str, Any]) -> Values:
    changes, allowed = checked(settings), engine_keys(lambda option: option.for_predict)
    if fixed := [key for key in changes if key not in allowed and stage_of(key) is not Stage.ADAPTING]:
        raise UserError(f"{fixed[0]} cannot be set for a prediction; only {', '.join(allowed)} and adapters' keys can")
    return changes


def _class_names(given: Sequence[str]) -> list[str]:
    if isinstance(given, str):
        raise UserError(f"the classes are one text, {given!r}; give a list of names")
    names = list(dict.fromkeys(composed(name).replace("_", " ").strip() for name in given))
    check_classes(len(names), "the list of classes")
    if names and (len(names) < 2 or "" in names):
        raise UserError(f"the classes are {names}; give two or more names, none of them empty")
    return names
