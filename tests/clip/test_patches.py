import shutil

import open_clip
import pytest
import torch
from torch.nn import functional as F

import support
from fed import Backbone
from fed.utils.files import cache_root

FEDOTP = ["TRAINER.ROWS", "FedOTP", "FED.ROUNDS", 2, *support.FEW_ITERATIONS]


def test_a_vits_patches_are_open_clips_tokens_projected(clip, monkeypatch):
    batch, tower = support.random_batch(clip), clip.model.visual
    monkeypatch.setattr(tower, "output_tokens", True)
    expected = F.normalize(tower(batch.pixels)[1] @ tower.proj, dim=-1)
    assert expected.shape == (7, 4, 16)
    torch.testing.assert_close(batch.patches, expected, rtol=0, atol=1e-3)


def test_a_resnets_patches_are_its_attention_pools_other_outputs():
    model = open_clip.CLIP(**support.TINY | {"vision_cfg": {"image_size": 64, "layers": (1, 1, 1, 1), "width": 8}})
    open_clip.set_model_preprocess_cfg(model, vars(open_clip.transform.PreprocessCfg(size=64)))
    batch, pool = support.random_batch(Backbone(model, support.tokenizer())), model.visual.attnpool
    grid = model.visual.forward_intermediates(batch.pixels, 1)["image_intermediates"][0].flatten(2).mT
    tokens = torch.cat([grid.mean(1, keepdim=True), grid], dim=1) + pool.positional_embedding
    query, key, value = (
        layer(tokens).unflatten(2, (pool.num_heads, -1)).transpose(1, 2)
        for layer in (pool.q_proj, pool.k_proj, pool.v_proj)
    )
    mixed = ((query @ key.mT / key.shape[-1] ** 0.5).softmax(-1) @ value).transpose(1, 2).flatten(2)
    torch.testing.assert_close(batch.patches, F.normalize(pool.c_proj(mixed)[:, 1:], dim=-1), rtol=0, atol=1e-3)


def test_the_disk_is_announced_and_the_patches_are_encoded_once(train_cold, capsys):
    first = train_cold("first", *FEDOTP)
    announced = capsys.readouterr().out
    assert f"The patch tokens of {first['images_encoded'] - 1} images take" in announced  # one was tried out before
    assert f"take {(first['images_encoded'] - 1) * 4 * 16 * 2 / 1e9:.3g} GB" in announced
    assert train_cold("second", *FEDOTP, "OPTIM.LR", 0.02)["images_encoded"] == 0
    assert "patch tokens" not in capsys.readouterr().out


@pytest.mark.parametrize("obstacle", ["the disk", "the key"])
def test_patches_that_do_not_fit_are_encoded_on_the_fly(train_cold, tmp_path, monkeypatch, capsys, obstacle):
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=10_000 if obstacle == "the disk" else 10**12)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        uncached = train_cold("uncached", *FEDOTP, "DATALOADER.PATCH_CACHE_GB", 0 if obstacle == "the key" else -1)
    assert "encoded at every step" in capsys.readouterr().out
    assert len(list(cache_root().glob("patches/*/*"))) <= 1
    assert train_cold("cached", *FEDOTP)["methods"] == uncached["methods"]
    tensors = (support.stored_tensors(tmp_path / name) for name in ("cached", "uncached"))
    torch.testing.assert_close(*tensors, rtol=0, atol=1e-3)
