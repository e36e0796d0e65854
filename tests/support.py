"""A tiny random CLIP, generated images, and a way to run the command line on them."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from fed import ADAPTER_REGISTRY, TRAINER_REGISTRY, Backbone, Batch
from fed._cli import main
from fed._config import resolve
from fed._storage import read_tensors
from fed._yaml import nest, node
from fed.clip._features import _finished
from fed.testtime._hook import Hook

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the sample data and mini-clip in ../shared")

CLASSES = ("apple", "blue_whale", "cat", "maple_tree", "pickup_truck", "rose")
TINY = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 16, "head_width": 8, "layers": 4},
    "text_cfg": {"width": 16, "heads": 2, "layers": 3},
    "init_logit_scale": 3.0,
}
tokenizer = cache(open_clip.SimpleTokenizer)


def tiny_model(seed=0, kind=open_clip.CLIP, **text_cfg):
    torch.manual_seed(seed)
    model = kind(**{**TINY, "text_cfg": TINY["text_cfg"] | text_cfg}).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide a path that drops them
            parameter.normal_(std=0.02)
    open_clip.set_model_preprocess_cfg(model, vars(open_clip.transform.PreprocessCfg(size=16)))
    return model


def tiny_backbone(seed=0):
    return Backbone(tiny_model(seed), tokenizer())


def write_backbone(folder, seed=0, **config):
    folder.mkdir(parents=True)
    save_file(tiny_model(seed).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY, **config}))
    return folder


def write_images(folder, classes=CLASSES, each=20, seed=0):
    """Each class is noise around a colour of its own."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        colour = np.random.default_rng(list(name.encode())).uniform(40, 215, 3)
        for number in range(each):
            pixels = np.clip(colour + rng.normal(0, 40, (20, 24, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def arguments(images, backbone, output, *extra, trainer="COTE"):
    small = "PROTOCOL BRFL FED.NUM_CLIENTS 3 FED.ALPHA 0.5 FED.ROUNDS 3 OPTIM.MAX_EPOCH 3 OPTIM.LR 0.01 TTA.VIEWS 4"
    places = ["--dataset", images, "--backbone", backbone, "--output-dir", output]
    flags = ["train", "--trainer", trainer, "--seed", 1, *places]
    small += " DATALOADER.TRAIN_X.BATCH_SIZE 8 TTA.COTE.TAU 0.9"  # so that COTE asks for views
    return [*map(str, flags), *small.split(), *map(str, extra)]


def train(images, backbone, output, *extra, trainer="COTE"):
    main(arguments(images, backbone, output, *extra, trainer=trainer))
    return json.loads((output / "results.json").read_text())


def make_trainer(clip, name, classnames=CLASSES, **options):
    """A registered trainer with its default options, bar those given."""
    kind = TRAINER_REGISTRY.get(name)
    values = {key: option.default for key, option in kind._options().items()}
    values |= {f"{kind._node()}.{key}": value for key, value in options.items()}
    assert len(values) == len(kind._options())
    torch.manual_seed(0)
    return kind(clip, node(nest(values), kind._node()), classnames)


def make_hook(name, **options):
    """A registered adapter with its default options, bar those given."""
    kind, chosen = ADAPTER_REGISTRY.get(name), {"TRAINER.NAME": "COTE", "DATASET.NAME": "ImageFolder"}
    cfg = resolve(chosen | {f"{kind._node()}.{key}": value for key, value in options.items()})
    return Hook(kind, node(cfg, kind._node()))


def random_batch(clip, images=7):
    pixels = torch.randn(images, 3, *clip.image._size, generator=torch.Generator().manual_seed(1))
    parts = clip.image._frozen(pixels, ["blocks", "patches"])
    return Batch.of(pixels=pixels, **{part: _finished(part, rows) for part, rows in parts.items()})


def stir(trainer):
    """Move every parameter off its start, where a zero may hide a mistake."""
    with torch.no_grad():
        for parameter in trainer.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return trainer


def text_features(clip, contexts, sentences, deep=()):
    """The text tower written out, for one sentence at a time. Each `X` in a sentence takes the next context token."""
    model, placeholder, features = clip._model, tokenizer().encode("X")[0], []
    for context, tokens in zip(contexts, tokenizer()(sentences), strict=True):
        x = model.token_embedding(tokens).index_put((tokens == placeholder,), context) + model.positional_embedding
        for number, block in enumerate(model.transformer.resblocks):
            if 1 <= number <= len(deep):
                x = torch.cat([x[:1], deep[number - 1], x[1 + len(deep[0]) :]])
            x = block(x[None], attn_mask=model.attn_mask)[0]
        features.append(model.ln_final(x)[tokens.argmax()] @ model.text_projection)
    return torch.nn.functional.normalize(torch.stack(features))


def assert_same_values_and_gradients(found, expected, trainer):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    direction, parameters = torch.randn_like(found), list(trainer.parameters())
    gradients = [torch.autograd.grad(one, parameters, direction) for one in (found, expected)]
    # A gradient that is truly zero, as an attention key's bias has, holds only the rounding of the larger ones.
    rounding = 1e-6 * max(plain.abs().max() for plain in gradients[1])
    for ours, plain in zip(*gradients, strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=max(1e-5, rounding) + 1e-3 * plain.abs().max())


def stored_tensors(run):
    """Everything that a finished run has learned."""
    tensors = {}
    for checkpoint in run.glob("*/checkpoint.safetensors"):
        files = [checkpoint, *checkpoint.parent.glob("clients/*/personalised.safetensors")]
        rounds = read_tensors(checkpoint)[1]["clients"]
        files += [checkpoint.parent / f"clients/{name}/round-{at}.safetensors" for name, at in rounds.items() if at]
        for file in files:
            tensors |= {f"{file.relative_to(run)}:{key}": value for key, value in read_tensors(file)[0].items()}
    return tensors


def assert_same_run(one, other):
    torch.testing.assert_close(stored_tensors(one), stored_tensors(other), rtol=0, atol=0)
    results = [json.loads((run / "results.json").read_text()) for run in (one, other)]
    for key in ("methods", "clients", "held_out", "rounds"):
        assert results[0][key] == results[1][key]
