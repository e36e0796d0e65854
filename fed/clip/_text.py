"""The one text encoder: from a context and class texts to class features."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fed._errors import UserError
from fed.clip._shared_prefix import Packing, encode_packed, pack, shares_prefix

_PLACEHOLDER = "X "
_CLASS_LISTS_KEPT = 1024  # each client may have a list of its own
_TOKENS_AT_ONCE = {"cpu": 2_700, "cuda": 16_000}  # on ViT-B/16, the backward pass takes about 0.4 MB for each


@dataclass(frozen=True)
class Prompt:
    """A context, [M, D] or a batch [B, M, D], and for each class the frozen text that follows it."""

    context: Tensor
    texts: tuple[str, ...]
    _: KW_ONLY
    per_class: bool = False  # the context is then [C, M, D], or a batch of those
    name_at: int | None = None  # moves each text, bar its full stop, to after this many context tokens
    deep: Tensor | None = None  # [J, M', D]: row j replaces the context's first M' tokens after block j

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
        kept = lru_cache(maxsize=_CLASS_LISTS_KEPT)
        self._tokens, self._packing = kept(self._tokenize), kept(self._pack)
        self._order, self._frozen = kept(self._reorder), kept(self._encode_template)
        self._device = self._tower.token_embedding.weight.device
        self.width: int = self._tower.token_embedding.embedding_dim
        self.depth = len(self._tower.transformer.resblocks)

    def embed(self, words: str) -> Tensor:
        """The context, [M, D], that spells these words."""
        self._require_room(words, f"the phrase {words!r}", "shorten it")
        tokens = self._tokenizer([words])[0, self._start : self._position_after(words)]
        return self._tower.token_embedding(tokens.to(self._device))

    def from_template(self, template: str, classnames: Sequence[str]) -> Prompt:
        """A hand-written prompt: the words before `{}` are its context, and the rest stays frozen."""
        words, rest = re.split(r"(?=\S*\{\})(?<!\S)", template, maxsplit=1)
        return Prompt(self.embed(words), tuple(rest.replace("{}", name) for name in classnames))

    def frozen(self, template: str, classnames: Sequence[str]) -> Tensor:
        """A hand-written prompt's unit features, [C, E], computed once."""
        return self._frozen(template, tuple(classnames))

    def encode(self, prompt: Prompt) -> Tensor:
        """Unit class features, [C, E] or [B, C, E]. Gradients flow to the context."""
        if prompt.deep is not None and len(prompt.deep) >= self.depth:
            raise ValueError(f"a tower of {self.depth} blocks takes {self.depth - 1} deep prompts at most")
        if not self._can_pack(prompt):
            return self._encode_plainly(prompt)
        *batch, length, width = prompt.context.shape
        contexts = prompt.context.reshape(batch[0] if batch else 1, length, width)
        features = encode_packed(self._tower, contexts, self._packing(prompt.texts, length), _deep(prompt))
        return F.normalize(features if batch else features[0], dim=-1)

    def _start_token(self) -> Tensor:
        return self._tower.token_embedding.weight[self._tokenizer([""])[0, 0]]

    def _can_pack(self, prompt: Prompt) -> bool:
        return self._shares_prefix and not prompt.per_class and prompt.name_at is None

    def _contexts_at_once(self, prompt: Prompt) -> int:
        """How many like this one to put in a call: enough to fill a GPU, and few enough for a CPU's caches."""
        key = prompt.texts, prompt.context.shape[-2]
        tokens = self._packing(*key).positions if self._can_pack(prompt) else self._tokens(*key)
        return max(1, _TOKENS_AT_ONCE[self._device.type] // tokens.numel())

    def _encode_plainly(self, prompt: Prompt) -> Tensor:
        """open_clip's own padded pass over each class, with the context written over the placeholders."""
        if prompt.context.ndim == 3 + prompt.per_class:
            return torch.stack([self._encode_plainly(prompt.with_context(one)) for one in prompt.context])
        length = prompt.context.shape[-2]

        def write(context: Tensor, tokens: Tensor) -> Tensor:
            rest = tokens[:, self._start + context.shape[-2] :]
            return torch.cat([tokens[:, : self._start], context.expand(len(tokens), -1, -1), rest], dim=1)

        def after_embedding(_module: object, _inputs: object, embedded: Tensor) -> Tensor:
            embedded = write(prompt.context, embedded)
            if prompt.name_at is None:
                return embedded
            return embedded.take_along_dim(self._order(prompt.texts, length, prompt.name_at)[..., None], dim=1)

        def after_block(context: Tensor, _module: object, _inputs: object, tokens: Tensor) -> Tensor:
            return write(context, tokens)

        with ExitStack() as hooks:
            hooks.enter_context(self._tower.token_embedding.register_forward_hook(after_embedding))
            for block, context in zip(self._tower.transformer.resblocks, _deep(prompt), strict=False):
                hooks.enter_context(block.register_forward_hook(partial(after_block, context)))
            return self._model.encode_text(self._tokens(prompt.texts, length), normalize=True)

    def _encode_template(self, template: str, classnames: tuple[str, ...]) -> Tensor:
        return self.encode(self.from_template(template, classnames))

    def _reorder(self, texts: tuple[str, ...], length: int, name_at: int) -> Tensor:
        """For each class, the positions in the order that puts its name inside the context."""
        order = torch.arange(self._tokenizer.context_length).repeat(len(texts), 1)
        for positions, text in zip(order, texts, strict=True):
            name_length = self._position_after(text.removesuffix(".")) - self._start
            moved = positions[self._start + name_at : self._start + length + name_length]
            moved.copy_(moved.roll(name_length))
        return order.to(self._device)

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


def _deep(prompt: Prompt) -> Sequence[Tensor]:
    return () if prompt.deep is None else prompt.deep.unbind()
