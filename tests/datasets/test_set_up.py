"""The shortcuts that make a large folder quick to read change no outcome."""

import hashlib

import numpy as np
import pytest
from PIL import Image

from fed import Datum, UserError
from fed.data.files import find_images
from fed.data.images import read_pictures


@pytest.mark.parametrize("side", [8, 128], ids=["without threads", "with threads"])
def test_images_keep_their_order_and_a_damaged_one_is_named(tmp_path, monkeypatch, side):
    monkeypatch.setattr("fed.data.images.READ_AT_ONCE", 3)
    rng = np.random.default_rng(0)
    paths = [tmp_path / f"{number}.png" for number in range(7)]
    for path in paths:
        Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).save(path)
    expected = [hashlib.sha256(path.read_bytes()).hexdigest()[:32] for path in paths]
    paths[4].write_bytes(paths[4].read_bytes()[:100])
    expected[4] = None
    items = [Datum(str(path)) for path in paths]

    with pytest.raises(UserError, match=r"4\.png"):
        read_pictures(items)
    assert [picture and picture.identity for picture in read_pictures(items, skip=True)] == expected


def test_a_link_to_itself_is_passed_over(tmp_path, caplog):
    (tmp_path / "loop").symlink_to("loop")
    assert find_images(tmp_path) == []
    assert "a link to nothing" in caplog.text
