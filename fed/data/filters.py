"""Blurs and warps. Each takes pixels in [0, 1], shaped (height, width, channels), and keeps the shape."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

Pixels = NDArray[np.floating]


def to_bytes(pixels: Pixels) -> NDArray[np.uint8]:
    """Clip and truncate to 8 bits. The margin keeps rounding error from costing a flat region one level."""
    return (np.clip(pixels, 0, 1) * 255 + 1e-6).astype(np.uint8)


def defocus_blur(pixels: Pixels, rng: np.random.Generator, radius: float, sigma: float) -> Pixels:
    """Convolve with a disc of this `radius`, whose edge is smoothed by a Gaussian of width `sigma`."""
    reach = max(8, int(radius))
    offsets = np.arange(-reach, reach + 1)
    disc = offsets[:, None] ** 2 + offsets**2 <= radius**2
    # A disc that touches its grid's edge gains about 1% from the mirroring, as it does in ImageNet-C.
    kernel = ndimage.gaussian_filter(disc / disc.sum(), sigma, mode="mirror", radius=1 if radius <= 8 else 2)
    padded = np.pad(pixels, ((reach, reach), (reach, reach), (0, 0)), mode="reflect")
    size = [fft.next_fast_len(length, real=True) for length in padded.shape[:2]]
    spectrum = fft.rfft2(padded, size, axes=(0, 1)) * fft.rfft2(kernel, size)[..., None]
    return fft.irfft2(spectrum, size, axes=(0, 1))[2 * reach : padded.shape[0], 2 * reach : padded.shape[1]]


def glass_blur(pixels: Pixels, rng: np.random.Generator, sigma: float, reach: int, passes: int) -> Pixels:
    """Blur, replace each pixel with a random one within `reach` (`passes` times), and blur again."""

    def blur(values: Pixels) -> Pixels:
        return ndimage.gaussian_filter(values, (sigma, sigma, 0), mode="nearest")

    height, width, channels = pixels.shape
    flat = to_bytes(blur(pixels)).reshape(-1, channels)
    for _ in range(passes):
        flat = flat[_glass_origins(height, width, reach, rng)]
    return blur(flat.reshape(pixels.shape) / 255)


def _glass_origins(height: int, width: int, reach: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """The flat index that each pixel's value comes from, after each in turn, last first, copies a random neighbour."""
    rows, columns = np.arange(height - reach, reach, -1), np.arange(width - reach, reach, -1)
    visited = (rows[:, None] * width + columns).ravel()
    right, down = rng.integers(-reach, reach, (len(visited), 2)).T
    own = np.arange(height * width)
    source = own.copy()
    source[visited] += down * width + right
    # A source with a higher index was overwritten earlier, so it holds its own source's value. Follow those chains
    # to their ends, doubling the stride each time.
    link = np.maximum(source, own)
    while not np.array_equal(further := link[link], link):
        link = further
    return source[link]


def motion_blur(pixels: Pixels, rng: np.random.Generator, radius: int, sigma: float) -> Pixels:
    """A `streak` at a random angle within 45° of the horizontal."""
    return streak(pixels, radius, sigma, rng.uniform(-45, 45))


def streak(pixels: Pixels, radius: int, sigma: float, degrees: float) -> Pixels:
    """ImageMagick's motion blur: half a Gaussian along a line of whole pixels, rounded to 8 bits."""
    height, width = pixels.shape[:2]
    reach = 2 * radius
    distances = np.arange(reach + 1)
    weights = np.exp(-(distances**2) / (2 * sigma**2))
    tops = reach + np.rint(distances * math.sin(math.radians(degrees))).astype(int)
    lefts = reach + np.rint(distances * math.cos(math.radians(degrees))).astype(int)
    padded = np.pad(pixels, ((reach, reach), (reach, reach), (0, 0)), mode="edge")
    total = np.zeros_like(pixels)
    for weight, top, left in zip(weights / weights.sum(), tops, lefts, strict=True):
        total += weight * padded[top : top + height, left : left + width]
    return np.rint(total * 255) / 255


def zoom_blur(pixels: Pixels, rng: np.random.Generator, last: float, step: float) -> Pixels:
    """The mean of the image and its enlargements by factors from 1 to `last`, in steps of `step`."""
    # Rounding in `zoom` depends on a factor's last bit, and arange gives the same bits as ImageNet-C's code.
    factors = np.arange(1, last + step / 2, step)
    total = pixels.copy()
    for factor in factors:
        total += zoom(pixels, factor)
    return total / (len(factors) + 1)


def zoom(pixels: Pixels, factor: float) -> Pixels:
    """Enlarge the centre bilinearly, corner pixel to corner pixel, and trim it to the original size."""
    for axis in (0, 1):
        length = pixels.shape[axis]
        kept = math.ceil(length / factor)
        enlarged = round(kept * factor)
        positions = np.linspace(0, kept - 1, enlarged)[(enlarged - length) // 2 :][:length]
        whole = positions.astype(int)
        index = (length - kept) // 2 + whole
        before, after = pixels.take(index, axis), pixels.take(index + 1, axis, mode="clip")
        after -= before
        after *= (positions - whole).reshape(-1, *[1] * (2 - axis))
        after += before
        pixels = after
    return pixels


def elastic_transform(
    pixels: Pixels, rng: np.random.Generator, amplitude: float, sigma: float, jitter: float
) -> Pixels:
    """A random affine warp of up to `jitter` pixels, then a random displacement field smoothed by `sigma`."""
    height, width = pixels.shape[:2]
    # Anchors closer than they are at 32 px could be jittered past each other, folding the image.
    spread = max(min(height, width), 32) // 3
    anchors = np.array([width // 2, height // 2]) + spread * np.array([[1, 1], [1, -1], [-1, -1]])
    moved = anchors + rng.uniform(-jitter, jitter, (3, 2))
    backwards = np.linalg.solve(np.column_stack([moved, np.ones(3)]), anchors)
    y, x = np.indices((height, width))
    source_x, source_y = (per_x * x + per_y * y + shift for per_x, per_y, shift in backwards.T)
    warped = _sample(pixels, source_y, source_x, "mirror")
    if amplitude == 0:
        return warped
    right, down = amplitude * _smooth(rng.uniform(-1, 1, (2, height, width)), sigma)
    return _sample(warped, y + down, x + right, "reflect")


def _sample(pixels: Pixels, y: Pixels, x: Pixels, border: str) -> Pixels:
    points = np.stack([y, x])
    planes = np.moveaxis(pixels, -1, 0)
    return np.dstack([ndimage.map_coordinates(plane, points, order=1, mode=border) for plane in planes])


def _smooth(fields: Pixels, sigma: float) -> Pixels:
    """Gaussian blur of the last two axes, cut at 3σ, with reflected borders.

    It is a product in the cosine basis, which spares us a kernel of up to a thousand taps.
    """
    reach = int(3 * sigma + 0.5)
    offsets = np.arange(-reach, reach + 1)
    weights = np.exp(-(offsets**2) / (2 * sigma**2))
    row_gain, column_gain = (
        np.average(np.cos(np.outer(np.arange(length), offsets) * np.pi / length), axis=1, weights=weights)
        for length in fields.shape[-2:]
    )
    return fft.idctn(fft.dctn(fields, axes=(-2, -1)) * np.outer(row_gain, column_gain), axes=(-2, -1))
