"""The one text encoder: from a context and class texts to class features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fed._errors import UserError
from fed.clip._shared_prefix import Packing, encode_packed, pack, shares_prefix

_PLACEHOLDER = "X "


@dataclass(frozen=True)
class Prompt:
    """A context, [M, D] or a batch [B, M, D], and for each class the frozen text that follows it."""

    context: Tensor
    texts: tuple[str, ...]

    def with_context(self, context: Tensor) -> "Prompt":
        return replace(self, context=context)


class TextEncoder:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._tower = getattr(model, "text", model)
        if not hasattr(self._tower, "token_embedding"):
            raise UserError(
                "this backbone's text tower is a Hugging Face model, which takes no learned context here; "
                "set MODEL.BACKBONE.NAME to one with open_clip's own text tower, such as ViT-B/16"
            )
        self._tokenizer = tokenizer
        self._shares_prefix = shares_prefix(self._tower)
        self._start = self._position_after("")  # 1 where the tokenizer has a start token, else 0
        self._tokens = lru_cache(maxsize=256)(self._tokenize)
        self._packing = lru_cache(maxsize=256)(self._pack)
        self._device = self._tower.token_embedding.weight.device
        self.width: int = self._tower.token_embedding.embedding_dim

    def embed(self, words: str) -> Tensor:
        """The context, [M, D], that spells these words."""
        self._require_room(words, f"the phrase {words!r}", "shorten it")
        tokens = self._tokenizer([words])[0, self._start : self._position_after(words)]
        return self._tower.token_embedding(tokens.to(self._device))

    def from_template(self, template: str, classnames: Sequence[str]) -> Prompt:
        """A hand-written prompt: the words before `{}` are its context, and the rest stays frozen."""
        words, rest = re.split(r"(?=\S*\{\})(?<!\S)", template, maxsplit=1)
        return Prompt(self.embed(words), tuple(rest.replace("{}", name) for name in classnames))

    def encode(self, prompt: Prompt) -> Tensor:
        """Unit class features, [C, E] or [B, C, E]. Gradients flow to the context."""
        if not self._shares_prefix:
            return self._encode_plainly(prompt)
        *batch, length, width = prompt.context.shape
        contexts = prompt.context.reshape(batch[0] if batch else 1, length, width)
        features = encode_packed(self._tower, contexts, self._packing(prompt.texts, length))
        return F.normalize(features if batch else features[0], dim=-1)

    def _encode_plainly(self, prompt: Prompt) -> Tensor:
        """open_clip's own padded pass over each class, with the context written over the placeholders."""
        if prompt.context.ndim == 3:
            return torch.stack([self._encode_plainly(prompt.with_context(one)) for one in prompt.context])
        length = len(prompt.context)

        def write_context(_module: object, _inputs: object, embedded: Tensor) -> Tensor:
            context = prompt.context.expand(len(embedded), -1, -1)
            return torch.cat([embedded[:, : self._start], context, embedded[:, self._start + length :]], dim=1)

        with self._tower.token_embedding.register_forward_hook(write_context):
            return self._model.encode_text(self._tokens(prompt.texts, length), normalize=True)

    def _tokenize(self, texts: tuple[str, ...], length: int) -> Tensor:
        for text in texts:
            self._require_room(
                _PLACEHOLDER * length + text,
                f"the class text {text!r} after {length} context tokens",
                "shorten the class name, or lower N_CTX",
            )
        return self._tokenizer([_PLACEHOLDER * length + text for text in texts]).to(self._device)

    def _pack(self, texts: tuple[str, ...], length: int) -> Packing:
        return pack(self._tokens(texts, length), self._start, length)

    def _require_room(self, text: str, what: str, cure: str) -> None:
        # Tokenizers cut long texts silently; given one more position, a cut text comes out differently.
        limit = self._tokenizer.context_length
        if not torch.equal(self._tokenizer([text]), self._tokenizer([text], limit + 1)[:, :limit]):
            raise UserError(f"{what} does not fit the text tower's {limit} positions; {cure}")

    def _position_after(self, words: str) -> int:
        one, other = self._tokenizer([f"{words} a", f"{words} b"], self._tokenizer.context_length + 1)
        return int((one != other).nonzero()[0])
