"""Speed, measured beside the plain way of doing the same thing in the same run."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import open_clip
import torch
from torch import Tensor
from torch.nn import functional as F

from fed._progress import progress
from fed._seeding import seeded_torch
from fed.clip._text import Prompt, TextEncoder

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
_CONTEXT_TOKENS = 16
# Seconds of each way come from as many passes, taken in turns so that a busy machine slows all alike.
_TURNS = 3
_PASSES_IN_A_TURN = {"shared_prefix": 5, "truncated": 2, "padded": 1}


def bench_text(architecture: str = "ViT-B-16-quickgelu") -> dict[str, Any]:
    """One forward and backward pass of the text tower: ours, CoOp's, and CoOp's cut to the longest prompt."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = open_clip.SimpleTokenizer()
    with seeded_torch("bench"):
        model = open_clip.CLIP(**open_clip.get_model_config(architecture)).eval().requires_grad_(False).to(device)
        encoder = TextEncoder(model, tokenizer)
        context = (0.02 * torch.randn(_CONTEXT_TOKENS, encoder.width)).to(device).requires_grad_()
        direction = torch.randn(len(TEXTS), model.embed_dim).to(device)
    tokens = tokenizer(["X " * _CONTEXT_TOKENS + text for text in TEXTS]).to(device)
    longest = int(tokens.argmax(1).max()) + 1
    ways = {
        "shared_prefix": lambda: encoder.encode(Prompt(context, TEXTS)),
        "truncated": _as_coop_does(model, context, tokens[:, :longest]),
        "padded": _as_coop_does(model, context, tokens),
    }

    def step(way: str) -> tuple[float, Tensor, Tensor]:
        started = time.perf_counter()
        features = ways[way]()
        (gradient,) = torch.autograd.grad(features, context, direction)
        gradient = gradient.cpu()  # which waits for a GPU
        return time.perf_counter() - started, features.detach(), gradient

    warm_up = {way: step(way) for way in progress("Warming up", "pass", ways)}
    passes = [way for way, count in _PASSES_IN_A_TURN.items() for _ in range(count)] * _TURNS
    timed = [(way, step(way)[0]) for way in progress("Timing", "pass", passes)]
    seconds = {way: statistics.median(taken for name, taken in timed if name == way) for way in ways}
    (_, features, gradient), (_, plain_features, plain_gradient) = warm_up["shared_prefix"], warm_up["padded"]
    return {
        "speedup": seconds["padded"] / seconds["shared_prefix"],
        "speedup_truncated": seconds["truncated"] / seconds["shared_prefix"],
        "max_feature_diff": (features - plain_features).abs().max().item(),
        "max_relative_gradient_diff": ((gradient - plain_gradient).abs().max() / plain_gradient.abs().max()).item(),
        **{f"seconds_{way}": taken for way, taken in seconds.items()},
        "architecture": architecture,
        "classes": len(TEXTS),
        "context_tokens": _CONTEXT_TOKENS,
        "device": str(device),
        "threads": torch.get_num_threads(),
    }


def _as_coop_does(model: Any, context: Tensor, tokens: Tensor) -> Callable[[], Tensor]:
    """Every position of every class goes through the tower. As in CoOp, frozen words are embedded beforehand."""
    embedded, length = model.token_embedding(tokens), tokens.shape[1]

    def encode() -> Tensor:
        x = torch.cat([embedded[:, :1], context.expand(len(tokens), -1, -1), embedded[:, 1 + len(context) :]], 1)
        x = model.transformer(x + model.positional_embedding[:length], attn_mask=model.attn_mask[:length, :length])
        ends = model.ln_final(x)[torch.arange(len(tokens)), tokens.argmax(1)]
        return F.normalize(ends @ model.text_projection, dim=-1)

    return encode
