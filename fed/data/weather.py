"""Snow, frost and fog: random layers laid over pixels in [0, 1]."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from fed.data.filters import Pixels, streak, to_bytes, zoom

_LUMA = (0.299, 0.587, 0.114)
# Mean colour and contrast (standard deviation) of random crops of ImageNet-C's five frost photographs.
_FROST_LOOKS = (
    ((0.31, 0.58, 0.65), 0.06),
    ((0.77, 0.79, 0.83), 0.08),
    ((0.77, 0.79, 0.82), 0.08),
    ((0.57, 0.62, 0.67), 0.10),
    ((0.40, 0.44, 0.49), 0.14),
)
_AREA_PER_CRYSTAL = 200


def snow(
    pixels: Pixels,
    rng: np.random.Generator,
    mean: float,
    deviation: float,
    flake_size: float,
    cut: float,
    radius: int,
    sigma: float,
    clear_share: float,
) -> Pixels:
    """Whiten the image, and add flakes: Gaussian noise that is enlarged, zeroed below `cut` and motion-blurred."""
    flakes = zoom(rng.normal(mean, deviation, (*pixels.shape[:2], 1)), flake_size)
    flakes[flakes < cut] = 0
    flakes = streak(to_bytes(flakes) / 255, radius, sigma, rng.uniform(-135, -45))
    whitened = np.maximum(pixels, 1.5 * (pixels * _LUMA).sum(axis=2, keepdims=True) + 0.5)
    return clear_share * pixels + (1 - clear_share) * whitened + flakes + flakes[::-1, ::-1]


def fog(pixels: Pixels, rng: np.random.Generator, strength: float, decay: float) -> Pixels:
    """Add a fractal cloud of this `strength`. A higher `decay` makes the cloud smoother."""
    height, width = pixels.shape[:2]
    cloud = _plasma(max(height, width, 32), decay, rng)[:height, :width, None]
    brightest = pixels.max()
    return (pixels + strength * cloud) * brightest / (brightest + strength)


def _plasma(least_side: int, decay: float, rng: np.random.Generator) -> Pixels:
    """A diamond-square map in [0, 1] that wraps around. Its side is a power of two."""
    corners = np.zeros((1, 1))
    roughness = 1.0
    while (side := len(corners)) < least_side:
        noise = rng.uniform(-roughness, roughness, (3, side, side))
        across = corners + np.roll(corners, -1, axis=1)
        down = corners + np.roll(corners, -1, axis=0)
        centres = (across + np.roll(across, -1, axis=0)) / 4 + noise[0]
        finer = np.empty((2 * side, 2 * side))
        finer[::2, ::2] = corners
        finer[1::2, 1::2] = centres
        finer[::2, 1::2] = (across + centres + np.roll(centres, 1, axis=0)) / 4 + noise[1]
        finer[1::2, ::2] = (down + centres + np.roll(centres, 1, axis=1)) / 4 + noise[2]
        corners = finer
        # The reference's noise is ω·U(−ω, ω), so dividing ω by the decay divides the noise by its square.
        roughness /= decay**2
    return (corners - corners.min()) / np.ptp(corners)


def frost(pixels: Pixels, rng: np.random.Generator, image_weight: float, ice_weight: float, shrink: int) -> Pixels:
    """Add a sheet of ice crystals, drawn `shrink` times smaller than they are at 224 px.

    This deviates from the reference, which crops one of five photographs. The crystals here are synthetic,
    with the mean colour and contrast of one of those photographs, so accuracy under frost is not exactly
    comparable with published figures.
    """
    height, width = pixels.shape[:2]
    colour, contrast = _FROST_LOOKS[rng.integers(len(_FROST_LOOKS))]
    # The sheet wraps around, so a large image can repeat it without seams.
    side = min(max(height, width, 32), 480 // shrink)
    # The reference shrinks its photographs without smoothing, which leaves them grainy.
    sheet = _ice_sheet(side * shrink, rng)[::shrink, ::shrink]
    ice = sheet[np.ix_(np.arange(height) % side, np.arange(width) % side)]
    return image_weight * pixels + ice_weight * np.clip(contrast * ice[..., None] + colour, 0, 1)


def _ice_sheet(side: int, rng: np.random.Generator) -> Pixels:
    """A square of crystals over a haze, which wraps around, with mean 0 and deviation 1."""
    points, shine = _crystals(side, rng)
    rows, columns = np.floor([points.imag, points.real]).astype(int) % side
    ice = np.bincount(rows * side + columns, shine, side**2).reshape(side, side)
    # Overlapping crystals saturate instead of adding up to white spots.
    ice = np.tanh(1.3 * ndimage.gaussian_filter(ice, 0.45, mode="wrap"))
    haze = ndimage.gaussian_filter(ice, 6, mode="wrap")
    sheet = ice + 0.5 * haze + rng.normal(0, 0.05, ice.shape)
    return (sheet - sheet.mean()) / sheet.std()


def _crystals(side: int, rng: np.random.Generator) -> tuple[NDArray[np.complexfloating], Pixels]:
    """Points x + iy along feather-shaped crystals, and the light that each point adds."""
    count = side**2 // _AREA_PER_CRYSTAL
    each = (count, 1)
    along = np.linspace(0, 1, 64)
    length = rng.uniform(15, 64, each)
    angle = rng.uniform(0, 2 * np.pi, each) + rng.normal(0, 0.5, each) * along
    stem_steps = np.exp(1j * angle) * length / len(along)
    stems = rng.uniform(0, side, each) + 1j * rng.uniform(0, side, each) + stem_steps.cumsum(axis=1)

    # Barbs leave both sides of the stem at 60°, as in ice, and shorten towards its tip.
    forks = np.s_[:, 3::5, None, None]
    turns = np.exp(1j * np.radians([[60], [-60]]))
    barb_steps = (stem_steps * (1.1 - along))[forks] * turns
    barb_steps = np.repeat(barb_steps * rng.uniform(0.3, 1.4, barb_steps.shape), 14, axis=-1)
    barbs = stems[forks] + barb_steps.cumsum(axis=-1)

    points = np.hstack([stems, barbs.reshape(count, -1)])
    spacing = np.abs(np.hstack([stem_steps, barb_steps.reshape(count, -1)]))
    return points.ravel(), (spacing * rng.uniform(0.3, 1, each) ** 2).ravel()
