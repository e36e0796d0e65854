"""What several methods have alike."""

import torch
from torch import nn

from fed import Backbone, Classes, Trainer


class FederatedBaseline(Trainer):
    """Before a centralised method in a class's bases, it federates that method with the FedTPG family's settings."""

    mode = "federated"
    presets_from = "FedCSAP"


def class_texts(classes: Classes) -> tuple[str, ...]:
    return tuple(f"{name}." for name in classes.names)


def initial_context(clip: Backbone, length: int, words: str = "") -> nn.Parameter:
    """The embeddings of the words, whatever their number, or else `length` random tokens."""
    if words := words.replace("_", " ").strip():
        return nn.Parameter(clip.text.embed(words))
    return nn.Parameter(0.02 * torch.randn(length, clip.text.width))
