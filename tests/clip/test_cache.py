"""The cache loses little when a run stops, stops nothing when read-only, and can be seen and cut."""

import errno
import os
import time
from itertools import count

import numpy as np
import pytest
import torch

import fed
from fed import Datum
from fed.cli.main import main
from fed.clip import features as features_module
from fed.clip.features import ImageFeatures
from fed.clip.image import ImageEncoder
from fed.data.images import Picture


@pytest.fixture
def pictures(images):
    return [Picture.of(Datum(str(path))) for path in sorted(images.rglob("*.png"))]


def test_a_stop_loses_at_most_a_minute_of_encoding(clip, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageEncoder, "images_at_once", lambda *_: 7)
    unbroken, encode, passes = ImageFeatures(clip, tmp_path / "unbroken")(pictures), ImageEncoder.encode_frozen, []

    def slowly(*given):
        passes.append(1)
        if len(passes) > 10:
            raise KeyboardInterrupt
        return encode(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ImageEncoder, "encode_frozen", slowly)
        patch.setattr(features_module, "time", type("Clock", (), {"monotonic": lambda: 10 * len(passes)}))
        ImageFeatures(clip, tmp_path)(pictures)
    resumed = ImageFeatures(clip, tmp_path)
    assert torch.equal(resumed(pictures), unbroken)
    assert resumed.computed == len(pictures) - 9 * 7


def test_a_read_only_cache_stops_nothing(train, monkeypatch, capsys):
    expected = train("writable", "SEED", 2, "TTA.METHODS", "ZERO")

    def refuse(path, *_):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setenv("FEDPROMPT_CACHE", os.environ["FEDPROMPT_CACHE"] + "-empty")
    monkeypatch.setattr("fed.clip.store.write_tensors", refuse)
    assert train("read-only", "SEED", 2, "TTA.METHODS", "ZERO")["methods"] == expected["methods"]
    assert "is read-only" in capsys.readouterr().out


@pytest.mark.parametrize("adapter", ["", "ZERO"])
def test_a_service_keeps_nothing_of_the_images_that_it_has_labelled(train, tmp_path, adapter):
    train("run")
    predictor, before = fed.Predictor(tmp_path / "run", adapter=adapter), set(tmp_path.rglob("*"))
    for level in range(5):
        predictor.predict(np.full((8, 8, 3), level, np.uint8))
    stores = predictor._evaluator.setup.features.stores  # noqa: SLF001
    assert sum(len(vars(store)["_rows"]) for store in stores.values()) == 1
    assert set(tmp_path.rglob("*")) == before


def test_the_command_shows_the_cache_and_trims_what_was_used_longest_ago(clip, pictures, tmp_path, capsys, refusal):
    root, days = tmp_path / "cache", count(30, -10)
    for first in (0, 10, 20):
        known = set(root.rglob("*.safetensors"))
        ImageFeatures(clip, root)(pictures[first : first + 10])
        (shard,) = set(root.rglob("*.safetensors")) - known
        os.utime(shard, (then := time.time() - next(days) * 86_400, then))
    (root / "data").mkdir()
    (kept := root / "data/weights.safetensors").write_bytes(bytes(2_000_000))
    ImageFeatures(clip, root)(pictures[:10])  # so the oldest is the one used last

    def left(*words):
        main(["cache", *words])
        features = ImageFeatures(clip, root).stores["features"]
        return [not features.missing([pictures[first].key]) for first in (0, 10, 20)]

    assert left() == [True, True, True]
    assert [line.split()[-3:-1] for line in capsys.readouterr().out.splitlines()[2:4]] == [
        ["1", "0.002"],
        ["3", "0.000"],
    ]
    assert left("trim", "--unused-days", "15") == [True, False, True]
    assert left("trim", "--max-gb", str(1.5 * shard.stat().st_size / 1e9)) == [True, False, False]
    assert left("trim", "--max-gb", "0") == [False] * 3 and kept.exists()
    assert "needs a limit" in refusal(main, ["cache", "trim"])
