"""The demo's images: scikit-learn's handwritten digits, painted in ten hues to make 100 classes."""

import colorsys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from fed.utils.progress import progress
from fed.utils.seeding import generator

IMAGE_SIZE = 32
HUE_DEGREES = {
    "red": 0,
    "orange": 30,
    "yellow": 60,
    "lime": 95,
    "green": 135,
    "cyan": 175,
    "azure": 210,
    "blue": 245,
    "purple": 285,
    "pink": 325,
}
DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CLASS_NAMES = tuple(f"{hue} {digit}" for hue in HUE_DEGREES for digit in DIGIT_NAMES)

# Neighbouring hues overlap, so that a client gains from learning its own classes.
_HUE_JITTER_DEGREES = 10
_BACKBONE_DIGITS_PER_VALUE = 60
_PAINTINGS_PER_DIGIT = 5
_SCAN_FULL_INK = 16


@dataclass(frozen=True)
class Digits:
    ink: np.ndarray  # uint8 [N, IMAGE_SIZE, IMAGE_SIZE]
    values: np.ndarray  # [N], from 0 to 9


def split_digits() -> tuple[Digits, Digits]:
    """Two disjoint sets of digits: one to train the backbone, and one for the clients."""
    scans = load_digits()
    ink = np.stack([_enlarge(scan) for scan in scans.images])
    rng = generator("demo", "split")
    for_backbone = np.zeros(len(ink), dtype=bool)
    for value in range(len(DIGIT_NAMES)):
        candidates = np.flatnonzero(scans.target == value)
        for_backbone[rng.choice(candidates, _BACKBONE_DIGITS_PER_VALUE, replace=False)] = True
    return (
        Digits(ink[for_backbone], scans.target[for_backbone]),
        Digits(ink[~for_backbone], scans.target[~for_backbone]),
    )


def paint(ink: np.ndarray, hues: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """RGB images `[N, H, W, 3]` of `ink` on black. `hues` are positions in `HUE_DEGREES`."""
    degrees = rng.normal(np.array(list(HUE_DEGREES.values()))[hues], _HUE_JITTER_DEGREES)
    colours = np.array([colorsys.hsv_to_rgb(turn % 1, 1, 1) for turn in degrees / 360], dtype=np.float32)
    return np.rint(ink[..., None] * colours[:, None, None]).astype(np.uint8)


def class_labels(hues: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Positions in `CLASS_NAMES`."""
    return hues * len(DIGIT_NAMES) + values


def write_images(folder: Path) -> None:
    """Write the clients' images as `folder/<hue>_<digit>/<n>.png`."""
    _, digits = split_digits()
    # Dealing the hues in turn to digits sorted by value makes the classes equal in size.
    sources = np.argsort(digits.values, kind="stable").repeat(_PAINTINGS_PER_DIGIT)
    hues = np.arange(len(sources)) % len(HUE_DEGREES)
    images = paint(digits.ink[sources], hues, generator("demo", "client hues"))
    labels = class_labels(hues, digits.values[sources])

    class_folders = [folder / name.replace(" ", "_") for name in CLASS_NAMES]
    for class_folder in class_folders:
        class_folder.mkdir()
    for number in progress("Painting the demo's digits", "image", range(len(images))):
        path = class_folders[labels[number]] / f"{number}.png"
        Image.fromarray(images[number]).save(path)


def _enlarge(scan: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(np.rint(scan * 255 / _SCAN_FULL_INK).astype(np.uint8))
    return np.asarray(grey.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))
