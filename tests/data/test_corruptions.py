"""The slow versions here take their random draws in the same order as the fast ones."""

import colorsys
import io
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from numpy.random import default_rng
from PIL import Image
from scipy import ndimage

from fed.data.corruptions import CORRUPTIONS, corrupt
from fed.data.filters import defocus_blur, elastic_transform, glass_blur
from fed.utils.errors import UserError

DETERMINISTIC = {"defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression"}


def run(levels, name, severity=5, parameter_set=32, seed=0):
    image = Image.fromarray(np.asarray(levels, dtype=np.uint8))
    return np.asarray(corrupt(image, name, severity, parameter_set, default_rng(seed))).astype(int)


def speckle(height, width):
    return default_rng(99).integers(0, 256, (height, width, 3))


def flat(level, side=32):
    return np.full((side, side, 3), level)


def scene(side):
    """Colourful, with detail at several scales."""
    noise = default_rng(7).normal(size=(side, side, 3))
    layers = sum(sigma * ndimage.gaussian_filter(noise, (sigma, sigma, 0)) for sigma in (1, 2, 4))
    return np.clip(100 + 45 * layers / layers.std(), 0, 255).astype(int)


def assert_truncates(levels, expected):
    lost = np.clip(expected, 0, 1) * 255 - levels
    assert lost.min() > -1e-4
    assert lost.max() < 1


def mirrored(index, length):
    index %= 2 * length - 2
    return min(index, 2 * length - 2 - index)


def reflected(index, length):
    index %= 2 * length
    return min(index, 2 * length - 1 - index)


def bilinear(pixels, y, x, border):
    height, width = pixels.shape[:2]
    return sum(
        (1 - abs(y - row)) * (1 - abs(x - column)) * pixels[border(row, height), border(column, width)]
        for row in (math.floor(y), math.floor(y) + 1)
        for column in (math.floor(x), math.floor(x) + 1)
    )


def slow_zoom(pixels, factor):
    height, width = pixels.shape[:2]
    rows, columns = math.ceil(height / factor), math.ceil(width / factor)
    centre = pixels[(height - rows) // 2 :, (width - columns) // 2 :][:rows, :columns]
    large = ndimage.zoom(centre, (factor, factor, 1), order=1, mode="nearest")
    return large[(large.shape[0] - height) // 2 :, (large.shape[1] - width) // 2 :][:height, :width]


def slow_streak(levels, radius, sigma, degrees):
    height, width = levels.shape[:2]
    weights = [math.exp(-(tap**2) / (2 * sigma**2)) for tap in range(2 * radius + 1)]
    total = np.zeros(levels.shape)
    for y, x, (tap, weight) in product(range(height), range(width), enumerate(weights)):
        row = min(max(y + round(tap * math.sin(math.radians(degrees))), 0), height - 1)
        column = min(max(x + round(tap * math.cos(math.radians(degrees))), 0), width - 1)
        total[y, x] += weight * levels[row, column]
    return np.round(total / sum(weights))


def test_names_and_their_order():
    assert " ".join(CORRUPTIONS) == (
        "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur snow frost "
        "fog brightness contrast elastic_transform pixelate jpeg_compression"
    )


@pytest.mark.parametrize(
    ("name", "severity", "parameter_set", "message"),
    [
        ("motion-blur", 5, 32, "did you mean motion_blur"),
        ("fog", 0, 32, "1 to 5, not 0"),
        ("fog", 6, 32, "1 to 5, not 6"),
        ("fog", 5, 64, "32 or 224, not 64"),
    ],
)
def test_bad_arguments_are_refused(name, severity, parameter_set, message):
    with pytest.raises(UserError, match=message):
        run(flat(0), name, severity, parameter_set)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_the_generator_alone_decides_the_result(name):
    with ThreadPoolExecutor(3) as pool:
        first, again, other = pool.map(lambda seed: run(scene(32), name, seed=seed), [1, 1, 2])
    assert np.array_equal(first, again)
    assert np.array_equal(first, other) == (name in DETERMINISTIC)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_set_32_keeps_any_size(name):
    for height, width in [(1, 1), (3, 50), (50, 3), (2, 1), (375, 500)]:
        assert run(speckle(height, width), name).shape == (height, width, 3)
    assert run(flat(0), name).shape == (32, 32, 3)


@pytest.mark.parametrize("name", ["defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "elastic_transform"])
def test_moving_pixels_about_leaves_a_flat_image_alone(name):
    for height, width in [(1, 1), (3, 50), (32, 32)]:
        assert (run(np.full((height, width, 3), (7, 201, 255)), name) == (7, 201, 255)).all()


@pytest.mark.parametrize(
    ("stored", "resized", "corner"), [((500, 375), (341, 256), (58, 16)), ((3, 7), (256, 597), (16, 186))]
)
def test_set_224_resizes_and_crops_first(stored, resized, corner):
    image = Image.fromarray(speckle(*stored[::-1]).astype(np.uint8))
    left, top = corner
    crop = np.asarray(image.resize(resized, Image.Resampling.BILINEAR))[top : top + 224, left : left + 224]
    assert_truncates(run(image, "contrast", 1, 224), (0.4 * crop + 0.6 * crop.mean(axis=(0, 1))) / 255)


# Elastic's severities trade a large affine warp for local ripples, so its damage has no order.
@pytest.mark.parametrize("name", [name for name in CORRUPTIONS if name != "elastic_transform"])
@pytest.mark.parametrize("parameter_set", [32, 224])
def test_damage_grows_with_severity(name, parameter_set):
    levels = scene(32 if parameter_set == 32 else 256)
    clean = levels if parameter_set == 32 else levels[16:240, 16:240]
    damage = [np.mean((run(levels, name, severity, parameter_set) - clean) ** 2) for severity in range(1, 6)]
    if (name, parameter_set) == ("motion_blur", 32):
        # Severity 4 differs from 3 only by taps beyond 6σ.
        assert damage.pop(3) == pytest.approx(damage[2])
    if name in {"glass_blur", "snow", "frost"}:
        # Several parameters change at once, and neighbouring severities can change places.
        assert 0 < damage[0] < damage[4]
    else:
        assert (np.diff([0, *damage]) > 0).all()


@pytest.mark.parametrize(("parameter_set", "severity", "sigma"), [(32, 1, 0.04), (32, 5, 0.1), (224, 2, 0.12)])
def test_gaussian_noise_has_its_deviation(parameter_set, severity, sigma):
    noisy = run(flat(128, 128), "gaussian_noise", severity, parameter_set)
    assert noisy.mean() == pytest.approx(127.5, abs=0.4)
    assert noisy.std() == pytest.approx(255 * sigma, rel=0.02)


@pytest.mark.parametrize("level", [0, 51, 153])
def test_shot_noise_counts_photons(level):
    photons = np.round(run(flat(level, 128), "shot_noise") / 255 * 50)
    assert photons.mean() == pytest.approx(level / 255 * 50, rel=0.01)
    assert photons.var() == pytest.approx(level / 255 * 50, rel=0.03)


def test_impulse_noise_hits_channels_separately():
    noisy = run(flat(128, 128), "impulse_noise")
    values, counts = np.unique(noisy, return_counts=True)
    assert values.tolist() == [0, 128, 255]
    assert counts / noisy.size == pytest.approx([0.035, 0.93, 0.035], abs=0.004)
    assert (noisy == 128).all(axis=2).mean() == pytest.approx(0.93**3, abs=0.01)


def test_defocus_spreads_a_point_over_its_disc():
    point = flat(0, 7)
    point[3, 3] = 255
    assert np.array_equal(run(point, "defocus_blur", 5)[..., 0], np.pad(np.full((3, 3), 255 // 9), 2))
    # At severity 2 the disc is one pixel, and the Gaussian's taps are 0.1065, 0.7870 and 0.1065.
    assert run(point, "defocus_blur", 2)[2:5, 2:5, 0].tolist() == [[2, 21, 2], [21, 157, 21], [2, 21, 2]]


@pytest.mark.parametrize(("radius", "reach", "taps"), [(4, 8, 1), (8, 8, 1), (10, 10, 2)])
def test_defocus_equals_a_direct_sum(radius, reach, taps):
    grid = list(product(range(-reach, reach + 1), repeat=2))
    disc = np.reshape([i * i + j * j <= radius**2 for i, j in grid], (2 * reach + 1, -1))
    bell = {(i, j): math.exp(-2 * (i * i + j * j)) for i, j in product(range(-taps, taps + 1), repeat=2)}
    pixels = speckle(13, 24) / 255
    expected = np.zeros_like(pixels)
    for down, right in grid:
        weight = sum(
            height * disc[mirrored(reach + down + i, len(disc)), mirrored(reach + right + j, len(disc))]
            for (i, j), height in bell.items()
        )
        rows, columns = (
            [mirrored(y + down, 13) for y in range(13)],
            [mirrored(x + right, 24) for x in range(24)],
        )
        expected += weight / disc.sum() / sum(bell.values()) * pixels[np.ix_(rows, columns)]
    np.testing.assert_allclose(defocus_blur(pixels, default_rng(0), radius, 0.5), expected)


@pytest.mark.parametrize(("sigma", "reach", "passes"), [(0.4, 1, 2), (1, 2, 3), (1.5, 4, 2)])
def test_glass_equals_copying_one_pixel_at_a_time(sigma, reach, passes):
    pixels, rng = speckle(30, 41) / 255, default_rng(0)
    levels = np.floor(ndimage.gaussian_filter(pixels, (sigma, sigma, 0), mode="nearest") * 255)
    for _, y, x in product(range(passes), range(30 - reach, reach, -1), range(41 - reach, reach, -1)):
        right, down = rng.integers(-reach, reach, 2)
        levels[y, x] = levels[y + down, x + right]
    expected = ndimage.gaussian_filter(levels / 255, (sigma, sigma, 0), mode="nearest")
    np.testing.assert_allclose(glass_blur(pixels, default_rng(0), sigma, reach, passes), expected)


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_motion_equals_a_sum_along_a_line(seed):
    expected = slow_streak(speckle(12, 20), 9, 2.5, default_rng(seed).uniform(-45, 45))
    assert np.array_equal(run(speckle(12, 20), "motion_blur", seed=seed), expected)


@pytest.mark.parametrize("size", [(32, 32), (19, 45)])
@pytest.mark.parametrize(("severity", "zooms"), [(1, 7), (2, 12), (3, 16), (4, 21), (5, 26)])
def test_zoom_is_the_mean_of_the_image_and_its_zooms(size, severity, zooms):
    pixels = speckle(*size) / 255
    copies = [pixels, *(slow_zoom(pixels, factor) for factor in np.arange(1, 2, 0.01)[:zooms])]
    assert_truncates(run(speckle(*size), "zoom_blur", severity), np.mean(copies, axis=0))


def test_snow_equals_its_recipe():
    pixels, rng = speckle(18, 23) / 255, default_rng(0)
    field = slow_zoom(rng.normal(0.25, 0.3, (18, 23, 1)), 2.25)
    flakes = np.floor(255 * np.where(field < 0.6, 0, np.minimum(field, 1)))
    flakes = slow_streak(flakes, 12, 6, rng.uniform(-135, -45)) / 255
    grey = 0.299 * pixels[..., :1] + 0.587 * pixels[..., 1:2] + 0.114 * pixels[..., 2:]
    expected = 0.85 * pixels + 0.15 * np.maximum(pixels, 1.5 * grey + 0.5) + flakes + np.rot90(flakes, 2)
    assert flakes.any()
    assert_truncates(run(speckle(18, 23), "snow", 4), expected)


def test_frost_has_the_colour_and_grain_of_the_photographs():
    ice = np.array([run(flat(0), "frost", seed=seed) + 0.5 for seed in range(60)]) / 255 / 0.45
    red, green, blue = ice.mean(axis=(0, 1, 2))
    assert red < green < blue
    # The expected values are those of 32 px crops of the reference's photographs.
    assert (red, green, blue) == pytest.approx((0.57, 0.65, 0.70), abs=0.05)
    assert ice.std(axis=(1, 2)).mean() == pytest.approx(0.086, rel=0.2)
    assert np.abs(np.diff(ice, axis=2)).mean() == pytest.approx(0.074, rel=0.2)


def test_frost_is_added_to_the_dimmed_image():
    assert (run(flat(100), "frost") - run(flat(0), "frost") == 75).all()


def test_frost_covers_a_large_image():
    tiles = run(np.zeros((200, 300, 3)), "frost")[..., 0].reshape(4, 50, 6, 50)
    assert tiles.std(axis=(1, 3)).min() > 3


@pytest.mark.parametrize(("height", "width", "side"), [(32, 32, 32), (20, 45, 64)])
def test_fog_equals_diamond_square_point_by_point(height, width, side):
    cloud, rng, half, omega = np.zeros((side, side)), default_rng(0), side // 2, 100
    diagonal, straight = [(-1, -1), (-1, 1), (1, -1), (1, 1)], [(-1, 0), (1, 0), (0, -1), (0, 1)]
    while half:
        for top, left, neighbours in [(half, half, diagonal), (0, half, straight), (half, 0, straight)]:
            for y, x in product(range(top, side, 2 * half), range(left, side, 2 * half)):
                around = [cloud[(y + i * half) % side, (x + j * half) % side] for i, j in neighbours]
                cloud[y, x] = sum(around) / 4 + omega * rng.uniform(-omega, omega)
        half, omega = half // 2, omega / 1.75
    cloud = (cloud - cloud.min()) / (cloud.max() - cloud.min())
    levels = speckle(height, width) // 2
    peak = levels.max() / 255
    expected = (levels / 255 + 1.5 * cloud[:height, :width, None]) * peak / (peak + 1.5)
    assert_truncates(run(levels, "fog"), expected)


def test_brightness_adds_to_the_hsv_value():
    levels = np.vstack([speckle(1, 60)[0], [(0, 0, 0), (255, 255, 255), (90, 90, 90), (0, 0, 1)]])
    hsv = [colorsys.rgb_to_hsv(*colour) for colour in levels / 255]
    expected = [colorsys.hsv_to_rgb(hue, saturation, min(value + 0.3, 1)) for hue, saturation, value in hsv]
    assert_truncates(run([levels], "brightness")[0], expected)


def test_contrast_shrinks_each_channel_towards_its_own_mean():
    assert run([[(0, 10, 255), (200, 30, 255)]], "contrast", 2).tolist() == [[[50, 15, 255], [150, 25, 255]]]


def test_pixelate_averages_boxes():
    # 3 × 4 pixels become 1 × 2 at a factor of 0.65.
    grey = np.array([[0, 20, 100, 120], [10, 30, 200, 220], [20, 40, 0, 20]])
    assert run(np.dstack([grey] * 3), "pixelate")[..., 0].tolist() == [[20, 20, 110, 110]] * 3


@pytest.mark.parametrize(("severity", "quality"), [(1, 80), (2, 65), (3, 58), (4, 50), (5, 40)])
def test_jpeg_is_a_round_trip_at_its_quality(severity, quality):
    file = io.BytesIO()
    Image.fromarray(scene(32).astype(np.uint8)).save(file, "JPEG", quality=quality)
    assert np.array_equal(run(scene(32), "jpeg_compression", severity), Image.open(file))


@pytest.mark.parametrize(("amplitude", "sigma", "jitter"), [(0, 0, 2.56), (3.2, 0.96, 0.96), (100, 25, 5)])
def test_elastic_equals_warping_one_pixel_at_a_time(amplitude, sigma, jitter):
    pixels, rng = speckle(33, 40) / 255, default_rng(0)
    # The centre is (20, 16), and a third of the short side is 11.
    anchors = np.array([(31, 27), (31, 5), (9, 5)])
    moved = anchors + rng.uniform(-jitter, jitter, (3, 2))
    right, down = (amplitude * ndimage.gaussian_filter(rng.uniform(-1, 1, (33, 40)), sigma, truncate=3) for _ in "xy")
    warped, expected = np.zeros_like(pixels), np.zeros_like(pixels)
    for y, x in np.ndindex(33, 40):
        along_edges = np.linalg.solve((moved[1:] - moved[0]).T, (x, y) - moved[0])
        source_x, source_y = anchors[0] + along_edges @ (anchors[1:] - anchors[0])
        warped[y, x] = bilinear(pixels, source_y, source_x, mirrored)
    for y, x in np.ndindex(33, 40):
        expected[y, x] = bilinear(warped, y + down[y, x], x + right[y, x], reflected)
    actual = elastic_transform(pixels, default_rng(0), amplitude, sigma, jitter)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(("parameter_set", "side"), [(32, 32), (224, 256)])
def test_elastic_ripples_grow_from_severity_3(parameter_set, side):
    ramp = flat(1, side) * np.linspace(0, 255, side)[:, None]
    warped = [run(ramp, "elastic_transform", severity, parameter_set) for severity in (3, 4, 5)]
    ripples = [np.diff(levels[8:-8, 8:-8], axis=1).std() for levels in warped]
    assert ripples[0] < ripples[1] < ripples[2]
