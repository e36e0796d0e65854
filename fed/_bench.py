"""Speed, measured beside the plain way of doing the same thing in the same run."""

import statistics
import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import open_clip
import torch
from torch import Tensor
from torch.nn import functional as F

from fed._errors import UserError
from fed._keys import all_options
from fed._progress import progress
from fed._registry import TRAINER_REGISTRY
from fed._seeding import seeded_torch
from fed._yaml import nest, node
from fed.clip._backbone import Backbone
from fed.clip._batch import Batch
from fed.clip._features import _finished
from fed.clip._text import Prompt
from fed.clip._weights import _quiet_libraries
from fed.federation._model import Model
from fed.federation._optimisation import Optimisation
from fed.federation._trainer import Classes

# The workload: the hundred class names of CIFAR-100.
_NAMES = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel
can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion
lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree
pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea
seal shark shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table
tank telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman
worm
"""
TEXTS = tuple(f"{name.replace('_', ' ')}." for name in _NAMES.split())
_ARCHITECTURE = "ViT-B-16-quickgelu"
_CONTEXT_TOKENS = 16
_STEP_CLASSES, _STEP_IMAGES, _STEP_LR = 20, 8, 0.003
# Each way's seconds are a median over its passes, taken in turns so that a busy machine slows all alike.
_TURNS = 3
_PASSES_IN_A_TURN = {"shared_prefix": 5, "truncated": 2, "padded": 1}

Way = Callable[[], tuple[Tensor, Tensor]]  # gives a value and its gradient


def bench_text(architecture: str = _ARCHITECTURE) -> dict[str, Any]:
    """One forward and backward pass of the text tower: ours, CoOp's, and CoOp's cut to the longest prompt."""
    with seeded_torch("bench"):
        clip = _random_backbone(architecture)
        context = (0.02 * torch.randn(_CONTEXT_TOKENS, clip.text.width)).to(clip.device).requires_grad_()
        direction = torch.randn(len(TEXTS), clip.feature_width).to(clip.device)
    tokens = clip.text._tokens(TEXTS, _CONTEXT_TOKENS)
    longest = int(tokens.argmax(1).max()) + 1

    def both_ways(encode: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        features = encode()
        return features.detach(), torch.autograd.grad(features, context, direction)[0]

    encoders = {
        "shared_prefix": lambda: clip.text.encode(Prompt(context, TEXTS)),
        "truncated": _as_coop_does(clip._model, context, tokens[:, :longest]),
        "padded": _as_coop_does(clip._model, context, tokens),
    }
    figures = _compare({way: partial(both_ways, encode) for way, encode in encoders.items()}, "feature")
    return figures | _about(clip, architecture, classes=len(TEXTS), context_tokens=_CONTEXT_TOKENS)


def bench_step(trainer: str, architecture: str = _ARCHITECTURE) -> dict[str, Any]:
    """A trainer's whole step, and the same with a padded pass for each context in turn, as in CoCoOp's loop."""
    kind = TRAINER_REGISTRY._require(trainer)
    options = node(nest({key: option.default for key, option in all_options().items()}), kind._node())
    classes = Classes(tuple(text.removesuffix(".") for text in TEXTS[:_STEP_CLASSES]))
    with seeded_torch("bench"):
        clip = _random_backbone(architecture)
        model = Model(kind(clip, options, classes.names).to(clip.device), "federated")
        pixels = torch.randn(_STEP_IMAGES, 3, *clip.image._size).to(clip.device)
    if not model.parameters:
        raise UserError(f"{trainer} has nothing to train; name another with --trainer")
    parts = clip.image._frozen(pixels, model.trainer.needs)  # cached on both sides
    batch = Batch.of(pixels=pixels, **{part: _finished(part, rows) for part, rows in parts.items()})
    labels, initial = torch.arange(_STEP_IMAGES, device=clip.device), deepcopy(model.trainer.state_dict())

    def step(shares_prefix: bool) -> tuple[Tensor, Tensor]:
        clip.text._shares_prefix = shares_prefix
        model.load(initial)
        optimiser = Optimisation().optimiser(model.parameters, _STEP_LR, {})
        optimiser.zero_grad()
        loss = model.backward(classes, batch, labels)
        optimiser.step()
        return loss, torch.cat([one.grad.flatten() for one in model.parameters.values() if one.grad is not None])

    figures = _compare({"shared_prefix": partial(step, True), "padded": partial(step, False)}, "loss")
    return figures | _about(clip, architecture, trainer=trainer, classes=_STEP_CLASSES, images=_STEP_IMAGES)


def _compare(ways: Mapping[str, Way], value: str) -> dict[str, float]:
    def timed(way: str) -> float:
        started = time.perf_counter()
        ways[way]()[1].flatten()[0].item()  # which waits for a GPU
        return time.perf_counter() - started

    outputs = {way: ways[way]() for way in progress("Warming up", "pass", ways)}
    passes = [way for way in ways for _ in range(_PASSES_IN_A_TURN[way])] * _TURNS
    taken = [(way, timed(way)) for way in progress("Timing", "pass", passes)]
    seconds = {way: statistics.median(one for name, one in taken if name == way) for way in ways}
    (ours, gradient), (plain, plain_gradient) = outputs["shared_prefix"], outputs["padded"]
    speedups = {"speedup": "padded", "speedup_truncated": "truncated"}
    return {
        **{figure: seconds[way] / seconds["shared_prefix"] for figure, way in speedups.items() if way in ways},
        f"max_{value}_diff": (ours - plain).abs().max().item(),
        "max_relative_gradient_diff": ((gradient - plain_gradient).abs().max() / plain_gradient.abs().max()).item(),
        **{f"seconds_{way}": one for way, one in seconds.items()},
    }


def _random_backbone(architecture: str) -> Backbone:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with _quiet_libraries():
        return Backbone(open_clip.create_model(architecture), open_clip.SimpleTokenizer(), device)


def _about(clip: Backbone, architecture: str, **workload: object) -> dict[str, Any]:
    return {"architecture": architecture, **workload, "device": str(clip.device), "threads": torch.get_num_threads()}


def _as_coop_does(model: Any, context: Tensor, tokens: Tensor) -> Callable[[], Tensor]:
    """Every position of every class goes through the tower. As in CoOp, frozen words are embedded beforehand."""
    embedded, length = model.token_embedding(tokens), tokens.shape[1]

    def encode() -> Tensor:
        x = torch.cat([embedded[:, :1], context.expand(len(tokens), -1, -1), embedded[:, 1 + len(context) :]], 1)
        x = model.transformer(x + model.positional_embedding[:length], attn_mask=model.attn_mask[:length, :length])
        ends = model.ln_final(x)[torch.arange(len(tokens)), tokens.argmax(1)]
        return F.normalize(ends @ model.text_projection, dim=-1)

    return encode
