import pytest
import torch

from fed import Datum, Deployed, Prompt, Stream
from fed.clip._features import ImageFeatures
from fed.data._images import Picture
from fed.testtime._hook import clip_prompt
from support import CLASSES


@pytest.fixture
def model(clip):
    generator, texts = torch.Generator().manual_seed(3), tuple(f"{name}." for name in CLASSES)
    prompts = [Prompt(0.05 * torch.randn(4, 16, generator=generator), texts) for _ in range(2)]
    return Deployed(clip, *prompts, clip_prompt(clip, "a photo of a {}, a thing.", CLASSES), lr=0.002, batch_size=4)


@pytest.fixture
def stream(clip, images, tmp_path):
    pictures = [Picture.of(Datum(str(path))) for path in sorted(images.rglob("*.png"))[::5]]
    return Stream(pictures, ImageFeatures(clip, tmp_path), seed=1, views=20)
