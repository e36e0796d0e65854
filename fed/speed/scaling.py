"""How time and memory grow with ten times the work. Each size has a new process, so that its peak is its own."""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import torch
from open_clip import IMAGENET_CLASSNAMES

from fed.clip.backbone import Backbone
from fed.clip.features import ImageFeatures
from fed.data.images import Picture
from fed.speed.measure import Figures, median_seconds
from fed.speed.workloads import NAMES, Setting, deal, first_round, new_model, pictures

Work = Callable[[], object]

_GROWTH = 10


def scaling(setting: Setting) -> Figures:
    smallest: dict[str, tuple[Callable[..., Work], str, int]] = {
        "classes": (partial(_round, clients=1, images_each=32), "classes", 100),
        "clients": (partial(_round, classes=20, images_each=32), "clients", 20),
        "training_images": (partial(_round, classes=20, clients=20), "images_each", 32),
        "encoded_images": (_encoding, "images", 16),
    }
    figures: Figures = {}
    for name, (prepare, what, size) in smallest.items():
        sizes = size, _GROWTH * size
        (seconds, peaks) = zip(*(_apart(setting, partial(prepare, **{what: one})) for one in sizes), strict=True)
        figures |= {f"{name}_time_ratio": seconds[1] / seconds[0], f"{name}_memory_ratio": peaks[1] / peaks[0]}
        for one, taken, peak in zip(sizes, seconds, peaks, strict=True):
            figures |= {f"{name}_{one}_seconds": taken, f"{name}_{one}_peak_gb": peak / 1e9}
    return figures


def _round(clip: Backbone, scratch: Path, classes: int, clients: int, images_each: int) -> Work:
    """PromptFL's, on made-up features in the cache."""
    names = tuple(IMAGENET_CLASSNAMES[:: len(IMAGENET_CLASSNAMES) // classes]) if classes >= 100 else NAMES[:classes]
    images, features = [Picture(str(at), "") for at in range(clients * images_each)], ImageFeatures(clip, scratch)
    data = deal(images, clients, classes)
    for own in data:
        features.stores["features"].put([one.picture.key for one in own], torch.randn(len(own), clip.feature_width))
    return partial(first_round, new_model(clip, "PromptFL", names), features, data, scratch)


def _encoding(clip: Backbone, scratch: Path, images: int) -> Work:
    some = pictures(images, (32, 32))
    return lambda: ImageFeatures(clip, Path(mkdtemp(dir=scratch))).prepare(some)


def _apart(setting: Setting, prepare: Callable[[Backbone, Path], Work]) -> tuple[float, int]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_seconds_and_peak, setting, prepare).result()


def _seconds_and_peak(setting: Setting, prepare: Callable[[Backbone, Path], Work]) -> tuple[float, int]:
    """The peak is the whole process's, or the GPU's, with the weights."""
    import resource  # which Windows lacks

    clip = setting.load()
    with TemporaryDirectory() as scratch:
        seconds = median_seconds({"work": prepare(clip, Path(scratch))})["work"]
    if clip.device.type == "cuda":
        return seconds, torch.cuda.max_memory_allocated()
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
