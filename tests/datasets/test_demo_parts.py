import colorsys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from fed.datasets.demo_parts import digits, tiny_clip

FEW_STEPS = 24


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ink_of(pixels):
    """Every hue has one channel at full strength, so that channel is the unpainted digit."""
    return np.maximum.reduce(np.dsplit(pixels, 3)).tobytes()


@pytest.fixture(scope="module")
def image_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    digits.write_images(folder)
    return folder


@pytest.fixture(scope="module")
def client_images(image_folder):
    """Pairs of a class folder's name and an image's pixels."""
    return [(path.parent.name, np.asarray(Image.open(path))) for path in sorted(image_folder.glob("*/*.png"))]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A briefly trained backbone as open_clip loads it, with the model and batches of its training."""
    folder = tmp_path_factory.mktemp("backbone")
    seen = SimpleNamespace(batches=[])
    logits = tiny_clip.clip_logits

    def recording_logits(model, images, tokens):
        seen.original = model
        seen.batches.append(images)
        return logits(model, images, tokens)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny_clip, "clip_logits", recording_logits)
        tiny_clip.write_backbone(folder, FEW_STEPS)
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
    return SimpleNamespace(
        model=model.eval(),
        preprocess=preprocess,
        prompts=tokenizer([f"a photo of a {name}." for name in digits.CLASS_NAMES]),
        **vars(seen),
    )


def as_pixels(batch, model):
    """Undo the normalisation that the saved folder declares."""
    preprocess_cfg = open_clip.get_model_preprocess_cfg(model)
    scaled = batch.permute(0, 2, 3, 1).numpy() * preprocess_cfg["std"] + preprocess_cfg["mean"]
    return np.rint(scaled * 255).astype(np.uint8)


def test_folder_holds_a_hundred_classes_of_similar_size(client_images):
    sizes = Counter(name for name, _ in client_images)
    assert len(sizes) == 100
    assert {"red_zero", "pink_nine"} <= set(sizes)
    assert 55 <= min(sizes.values()) <= max(sizes.values()) <= 65
    assert {pixels.shape for _, pixels in client_images} == {(32, 32, 3)}


def test_each_client_digit_is_painted_five_times(client_images):
    paintings = Counter(ink_of(pixels) for _, pixels in client_images)
    assert len(paintings) == 1797 - 600
    assert set(paintings.values()) == {5}


def test_class_names_describe_their_images(client_images):
    _, of_clients = digits.split_digits()
    value_of = {ink.tobytes(): value for ink, value in zip(of_clients.ink, of_clients.values, strict=True)}
    for name, pixels in client_images:
        hue, digit = name.split("_")
        assert digit == digits.DIGIT_NAMES[value_of[ink_of(pixels)]]
        degrees = 360 * colorsys.rgb_to_hsv(*pixels.mean(axis=(0, 1)))[0]
        assert abs((degrees - digits.HUE_DEGREES[hue] + 180) % 360 - 180) < 50


def test_backbone_trains_on_no_client_digit(trained, client_images):
    trained_on = {ink_of(pixels) for pixels in as_pixels(torch.cat(trained.batches), trained.model)}
    own_digits, _ = digits.split_digits()
    assert trained_on <= {ink.tobytes() for ink in own_digits.ink}
    assert trained_on.isdisjoint(ink_of(pixels) for _, pixels in client_images)


def test_images_are_the_same_each_time(image_folder, tmp_path):
    digits.write_images(tmp_path)
    assert contents(tmp_path) == contents(image_folder)


def test_backbone_neither_reads_nor_moves_the_global_generator(tmp_path):
    written = []
    for seed in (1, 2):
        folder = tmp_path / str(seed)
        folder.mkdir()
        with torch.random.fork_rng([]):
            before = torch.manual_seed(seed).get_state()
            tiny_clip.write_backbone(folder, steps=2)
            assert torch.equal(torch.get_rng_state(), before)
        written.append(contents(folder))
    assert written[0] == written[1]


@torch.no_grad()
def test_loaded_backbone_gives_the_logits_of_the_trained_one(trained):
    batch = trained.batches[0]
    images = [trained.preprocess(Image.fromarray(pixels)) for pixels in as_pixels(batch, trained.model)]
    loaded, _ = trained.model.get_logits(torch.stack(images), trained.prompts)
    expected = tiny_clip.clip_logits(trained.original, batch, trained.prompts)
    assert trained.prompts.shape == (100, 77)
    torch.testing.assert_close(loaded, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_few_steps_beat_guessing_on_client_images(trained, client_images):
    sample = client_images[::20]
    images = torch.stack([trained.preprocess(Image.fromarray(pixels)) for _, pixels in sample])
    labels = torch.tensor([digits.CLASS_NAMES.index(name.replace("_", " ")) for name, _ in sample])
    logits, _ = trained.model.get_logits(images, trained.prompts)
    assert cross_entropy(logits, labels) < np.log(100) - 0.5
