"""The ways in which an accelerator is fed give the pixels of the plain way."""

from unittest import mock

import loky
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fed import Datum
from fed.clip.crops import Crops
from fed.clip.pixels import PixelFeed
from fed.data.images import Corruption, Picture
from fed.data.views import View


@given(st.data(), st.tuples(st.integers(1, 90), st.integers(1, 90)), st.tuples(st.integers(1, 40), st.integers(1, 40)))
def test_crops_are_pillows(data, source, size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*source, 3), dtype=np.uint8))
    spans = [st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True).map(sorted) for side in image.size]
    drawn = data.draw(st.lists(st.tuples(*spans, st.booleans()), min_size=1, max_size=4))
    boxes, flips = [(left, top, right, bottom) for (left, right), (top, bottom), _ in drawn], [one[2] for one in drawn]
    for found, box, flip in zip(Crops(image, boxes, flips, size).on(torch.device("cpu")), boxes, flips, strict=True):
        expected = np.array(image.crop(box).resize(size[::-1], Image.Resampling.BILINEAR))
        assert np.abs(found.permute(1, 2, 0).numpy() - (expected[:, ::-1] if flip else expected)).max() <= 1


@pytest.fixture
def pictures(images):
    return [Picture.of(Datum(str(path))) for path in sorted(images.rglob("*.png"))[::30]]


def feed(clip, has_accelerator):
    """A feed chooses its way by the device that it is made for. This one then computes on the CPU."""
    with mock.patch.object(clip, "device", torch.device("cuda" if has_accelerator else "cpu")):
        return PixelFeed(clip, workers=1)


@pytest.mark.parametrize("has_accelerator", [False, True])
def test_an_image_is_decoded_once_for_all_its_views(clip, pictures, monkeypatch, has_accelerator):
    views = [View(picture, 1, number) for picture in pictures for number in range(10)]
    expected = torch.stack([clip.preprocess(view.render(clip.image.size)) for view in views])
    decoded, cropped, render, crop = [], [], Picture.render, Crops.on
    monkeypatch.setattr(Picture, "render", lambda picture: decoded.append(picture) or render(picture))
    monkeypatch.setattr(Crops, "on", lambda crops, device: cropped.append(crop(crops, device)) or cropped[-1])
    batches = list(feed(clip, has_accelerator).batches(views, 4))
    grey_level = 1.01 / 255 / min(clip.preprocessing["std"])
    torch.testing.assert_close(torch.cat(batches), expected, rtol=0, atol=grey_level * has_accelerator)
    assert list(map(len, batches)) == [4] * 10
    assert len(decoded) == len(pictures)
    assert sum(map(len, cropped)) == (len(views) if has_accelerator else 0)


def test_corruptions_from_worker_processes_are_the_same(clip, pictures, monkeypatch):
    corrupted = [Picture(one.identity, one.source, Corruption(1, 5, 0)) for one in pictures]
    expected = torch.stack([clip.preprocess(one.render()) for one in corrupted])
    monkeypatch.setattr("fed.data.images.corrupt", None)  # so that only another process can do it
    try:
        assert torch.equal(feed(clip, has_accelerator=True).whole(corrupted), expected)
    finally:
        loky.get_reusable_executor(1).shutdown()
