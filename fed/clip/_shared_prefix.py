"""The fast text path.

In a causal tower the start token and the context give the same activations for every class, and padding
affects nothing. So one sequence holds that prefix once, then each class's own tokens, and every layer but
attention runs over it as it is. For attention, whole classes are gathered into short rows that each see the
prefix, which keeps the cost linear in the number of classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import open_clip
import torch
from open_clip.transformer import ResidualAttentionBlock, TextTransformer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

_ROW_TOKENS = 48
_PREFIX = -1  # the owner of the tokens that all classes share


@dataclass(frozen=True)
class _Rows:
    """Who attends to whom."""

    queries: Tensor  # [R, Q], indices into the tokens that ask
    keys: Tensor  # [R, K], indices into the packed sequence
    visible: Tensor  # [R, 1, Q, K]
    results: Tensor  # the places among the R·Q outputs that are not filler


@dataclass(frozen=True)
class Packing:
    start: Tensor  # ids of the tokens before the context
    tails: Tensor  # ids of every class's own tokens, end to end
    positions: Tensor  # of each packed token within its own prompt
    ends: Tensor  # where each class's end-of-text token lies
    all_tokens: _Rows
    ends_only: _Rows


def shares_prefix(tower: Any) -> bool:
    """Whether this is CLIP's own kind of tower: causal, of standard blocks, and read at its last token."""
    return (
        type(tower) in (open_clip.CLIP, TextTransformer)
        and tower.attn_mask is not None
        and getattr(tower, "text_pool_type", getattr(tower, "pool_type", None)) == "argmax"
        and getattr(tower, "cls_emb", None) is None
        and not getattr(tower, "use_pad_mask", False)
        and all(type(block) is ResidualAttentionBlock for block in tower.transformer.resblocks)
    )


def pack(tokens: Tensor, start: int, context_length: int) -> Packing:
    """Lay out padded prompts, [C, L], whose context begins at position `start`."""
    device, tokens = tokens.device, tokens.cpu()
    prefix = list(range(start + context_length))
    positions, owners, ends = list(prefix), [_PREFIX] * len(prefix), []
    rows: list[list[int]] = [list(prefix)]
    for label, last in enumerate(tokens.argmax(dim=1).tolist()):
        own = range(len(prefix), last + 1)
        if len(rows[-1]) + len(own) > _ROW_TOKENS:
            rows.append([])
        rows[-1] += range(len(positions), len(positions) + len(own))
        positions += own
        owners += [label] * len(own)
        ends.append(len(positions) - 1)
    owner, position, is_end = torch.tensor(owners), torch.tensor(positions), set(ends)
    keys = [rows[0], *(prefix + row for row in rows[1:])]
    return Packing(
        start=tokens[0, :start].to(device),
        tails=tokens[owner[len(prefix) :], position[len(prefix) :]].to(device),
        positions=position.to(device),
        ends=torch.tensor(ends, device=device),
        all_tokens=_rows(rows, keys, owner, device),
        ends_only=_rows([[token for token in row if token in is_end] for row in rows], keys, owner, device),
    )


def _rows(queries: list[list[int]], keys: list[list[int]], owner: Tensor, device: torch.device) -> _Rows:
    def padded(rows: list[list[int]]) -> Tensor:
        return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, padding_value=-1)

    query, key = padded(queries), padded(keys)
    asking, asked = query[:, :, None], key[:, None, :]
    visible = (asked >= 0) & (asked <= asking) & ((owner[asked] == _PREFIX) | (owner[asked] == owner[asking]))
    visible |= asking < 0  # a filler query that saw nothing would give NaN
    is_query = query.flatten() >= 0
    # Queries are numbered among themselves, since only they are projected.
    numbered = (is_query.cumsum(0) - 1).clamp(min=0).view_as(query)
    parts = numbered, key.clamp(min=0), visible[:, None], is_query.nonzero()[:, 0]
    return _Rows(*(part.to(device) for part in parts))


def encode_packed(tower: Any, contexts: Tensor, packing: Packing, deep: Sequence[Tensor] = ()) -> Tensor:
    """[B, M, D] → [B, C, E], not normalised. `deep` holds a context for each block after the first."""
    start, tails = (
        tower.token_embedding(ids)[:, None].expand(-1, len(contexts), -1) for ids in (packing.start, packing.tails)
    )
    # Tokens come first, [N, B, D], so that gathering one copies a single run of memory.
    x = torch.cat([start, contexts.transpose(0, 1), tails]) + tower.positional_embedding[packing.positions, None]
    *blocks, last = tower.transformer.resblocks
    for number, block in enumerate(blocks):
        x = _block(block, x, packing.all_tokens)
        if number < len(deep):
            written = deep[number][:, None].expand(-1, len(contexts), -1)
            x = torch.cat([x[: len(start)], written, x[len(start) + len(written) :]])
    x = tower.ln_final(_block(last, x, packing.ends_only, keep=packing.ends)).transpose(0, 1)
    projection = tower.text_projection
    if isinstance(projection, nn.Linear):
        return projection(x)
    return x if projection is None else x @ projection


def _block(block: Any, x: Tensor, rows: _Rows, keep: Tensor | None = None) -> Tensor:
    """One residual block, with an output for the tokens in `keep` only, if that is given."""
    attention, normed = block.attn, block.ln_1(x)
    weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
    asking = normed
    if keep is not None:
        x, asking = x.index_select(0, keep), normed.index_select(0, keep)

    def heads(tokens: Tensor, part: int, index: Tensor) -> Tensor:
        projected = F.linear(tokens, weights[part], biases[part]).index_select(0, index.flatten())
        return projected.view(*index.shape, -1, attention.head_dim).transpose(1, 2)  # [R, B·H, tokens, d]

    query, key, value = (
        heads(asking, 0, rows.queries),
        heads(normed, 1, rows.keys),
        heads(normed, 2, rows.keys),
    )
    mixed = F.scaled_dot_product_attention(query, key, value, rows.visible)
    mixed = mixed.transpose(1, 2).reshape(-1, *x.shape[1:]).index_select(0, rows.results)
    x = x + block.ls_1(attention.out_proj(mixed))
    return x + block.ls_2(block.mlp(block.ln_2(x)))
