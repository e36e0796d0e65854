"""The 15 common corruptions of Hendrycks and Dietterich (ICLR 2019), at five severities.

Parameter set 32 is CIFAR-10-C's and 224 is ImageNet-C's. Frost is synthetic: see `weather.frost`.
"""

import io
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from fed.data.filters import (
    Pixels,
    defocus_blur,
    elastic_transform,
    glass_blur,
    motion_blur,
    to_bytes,
    zoom_blur,
)
from fed.data.weather import fog, frost, snow
from fed.utils.errors import UserError, unknown


def gaussian_noise(pixels: Pixels, rng: np.random.Generator, sigma: float) -> Pixels:
    """Add noise with standard deviation `sigma` to each value of `pixels`, [H, W, 3] in the range 0 to 1."""
    return pixels + rng.normal(0, sigma, pixels.shape)


def shot_noise(pixels: Pixels, rng: np.random.Generator, photons: float) -> Pixels:
    """Poisson noise, as if a value of 1 were `photons` photons on average. Fewer photons give more noise."""
    return rng.poisson(pixels * photons) / photons


def impulse_noise(pixels: Pixels, rng: np.random.Generator, share: float) -> Pixels:
    """Salt-and-pepper noise: set a random `share` of the values to 0 or 1, in each channel independently."""
    draws = rng.random(pixels.shape)
    return np.where(draws < share, draws < share / 2, pixels)


def brightness(pixels: Pixels, rng: np.random.Generator, lift: float) -> Pixels:
    """Raise V in HSV. With hue and saturation fixed, that scales the three channels alike."""
    value = pixels.max(axis=2, keepdims=True)
    # Black has no saturation, so it turns grey.
    proportions = np.divide(pixels, value, out=np.ones_like(pixels), where=value > 0)
    return proportions * np.minimum(value + lift, 1)


def contrast(pixels: Pixels, rng: np.random.Generator, factor: float) -> Pixels:
    """Scale each value's distance from its channel's mean by `factor`. A factor below 1 lowers the contrast."""
    mean = pixels.mean(axis=(0, 1))
    return (pixels - mean) * factor + mean


def pixelate(pixels: Pixels, rng: np.random.Generator, factor: float) -> Pixels:
    """Shrink each side to `factor` times its length, then enlarge the image again, both with a box filter."""
    image = Image.fromarray(to_bytes(pixels))
    coarse = max(1, int(image.width * factor)), max(1, int(image.height * factor))
    return np.asarray(image.resize(coarse, Image.Resampling.BOX).resize(image.size, Image.Resampling.BOX)) / 255


def jpeg_compression(pixels: Pixels, rng: np.random.Generator, quality: int) -> Pixels:
    """Encode the image as a JPEG and decode it again. A lower `quality`, on Pillow's scale, loses more detail."""
    encoded = io.BytesIO()
    Image.fromarray(to_bytes(pixels)).save(encoded, "JPEG", quality=quality)
    with Image.open(encoded) as decoded:
        return np.asarray(decoded) / 255


# For each corruption and parameter set, the arguments that follow `pixels` and `rng` at severities 1 to 5.
_SETTINGS: dict[Callable[..., Pixels], dict[int, Sequence[float | tuple[float, ...]]]] = {
    gaussian_noise: {32: [0.04, 0.06, 0.08, 0.09, 0.1], 224: [0.08, 0.12, 0.18, 0.26, 0.38]},
    shot_noise: {32: [500, 250, 100, 75, 50], 224: [60, 25, 12, 5, 3]},
    impulse_noise: {32: [0.01, 0.02, 0.03, 0.05, 0.07], 224: [0.03, 0.06, 0.09, 0.17, 0.27]},
    defocus_blur: {
        32: [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
        224: [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
    },
    glass_blur: {
        32: [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
        224: [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    },
    motion_blur: {
        32: [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
        224: [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
    },
    zoom_blur: {
        32: [(1.06, 0.01), (1.11, 0.01), (1.15, 0.01), (1.2, 0.01), (1.25, 0.01)],
        224: [(1.11, 0.01), (1.15, 0.01), (1.2, 0.02), (1.24, 0.02), (1.3, 0.03)],
    },
    snow: {
        32: [
            (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
            (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
            (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
            (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
            (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
        ],
        224: [
            (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
            (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
            (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
            (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
            (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
        ],
    },
    frost: {
        32: [(1, 0.2, 5), (1, 0.3, 5), (0.9, 0.4, 5), (0.85, 0.4, 5), (0.75, 0.45, 5)],
        224: [(1, 0.4, 1), (0.8, 0.6, 1), (0.7, 0.7, 1), (0.65, 0.7, 1), (0.6, 0.75, 1)],
    },
    fog: {
        32: [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
        224: [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    },
    brightness: {32: [0.05, 0.1, 0.15, 0.2, 0.3], 224: [0.1, 0.2, 0.3, 0.4, 0.5]},
    contrast: {32: [0.75, 0.5, 0.4, 0.3, 0.15], 224: [0.4, 0.3, 0.2, 0.1, 0.05]},
    elastic_transform: {
        32: [(0, 0, 2.56), (1.6, 6.4, 2.24), (2.56, 1.92, 1.92), (3.2, 1.28, 1.6), (3.2, 0.96, 0.96)],
        224: [
            (488, 170.8, 24.4),
            (488, 19.52, 48.8),
            (12.2, 2.44, 4.88),
            (17.08, 2.44, 4.88),
            (29.28, 2.44, 4.88),
        ],
    },
    pixelate: {32: [0.95, 0.9, 0.85, 0.75, 0.65], 224: [0.6, 0.5, 0.4, 0.3, 0.25]},
    jpeg_compression: {32: [80, 65, 58, 50, 40], 224: [25, 18, 15, 10, 7]},
}
_BY_NAME = {corruption.__name__: corruption for corruption in _SETTINGS}

CORRUPTIONS: tuple[str, ...] = tuple(_BY_NAME)


def corrupt(image: Image.Image, name: str, severity: int, parameter_set: int, rng: np.random.Generator) -> Image.Image:
    """A corrupted RGB copy of `image`, which depends on nothing but the arguments.

    Args:
        image: in any mode.
        name: one of `CORRUPTIONS`.
        severity: from 1 to 5.
        parameter_set: 32 keeps the image's size; 224 resizes its short side to 256 and crops the central 224.
        rng: the source of all randomness.
    """
    if name not in _BY_NAME:
        raise unknown("corruption", name, CORRUPTIONS)
    if severity not in range(1, 6):
        raise UserError(f"the corruption severity must be 1 to 5, not {severity!r}")
    if parameter_set not in (32, 224):
        raise UserError(f"the corruption parameter set must be 32 or 224, not {parameter_set!r}")
    image = image.convert("RGB")
    if parameter_set == 224:
        image = _central_224(image)
    corruption = _BY_NAME[name]
    setting = _SETTINGS[corruption][parameter_set][severity - 1]
    arguments = setting if isinstance(setting, tuple) else (setting,)
    return Image.fromarray(to_bytes(corruption(np.asarray(image) / 255, rng, *arguments)))


def _central_224(image: Image.Image) -> Image.Image:
    width, height = (256 * length // min(image.size) for length in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    return image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
