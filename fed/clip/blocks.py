"""A fast forward pass through a frozen transformer block, used by both towers."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor
from torch.nn import functional as F

_QUICK_GELU = 1.702
SMALLEST_PACKED = 128 * 128  # weights in a layer; below that, calling oneDNN costs more than it saves
# With only AVX2, torch's default is as fast. A timing trial could choose differently each run, and change rounding.
PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # queries, keys and values, each with its heads concatenated


def is_standard(transformer: Any) -> bool:
    """True if every block is open_clip's plain residual block, the only kind that `Block` can run."""
    return all(type(block) is ResidualAttentionBlock for block in transformer.resblocks)


class Block:
    """Runs one of open_clip's frozen blocks in `dtype`, leaving the attention itself to the caller."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        attention, (widen, activation, narrow) = block.attn, block.mlp
        self._block, self.head_width = block, attention.head_dim
        projections = zip(attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True)
        self._query, self._key, self._value = (FrozenLinear(weight, bias, dtype) for weight, bias in projections)
        self._output = FrozenLinear(attention.out_proj.weight, attention.out_proj.bias, dtype)
        # QuickGELU is silu(1.702 x) / 1.702. With the factors in the weights, it takes one pass in place of three.
        factor = _QUICK_GELU if type(activation) is QuickGELU else 1.0
        self._activation: Callable[[Tensor], Tensor] = activation if factor == 1 else F.silu
        self._widen = FrozenLinear(widen.weight, widen.bias * factor, dtype, factor)
        self._narrow = FrozenLinear(narrow.weight, narrow.bias, dtype, 1 / factor)

    def __call__(self, x: Tensor, attend: Attend, keep: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The block's output tokens.

        Args:
            x: the input tokens, with the width as the last dimension.
            attend: computes attention from the projected queries, keys and values.
            keep: selects the tokens whose output is needed. The others serve only as keys and values.
        """
        block = self._block
        querying = normed = block.ln_1(x)
        if keep:
            x, querying = keep(x), keep(normed)
        x = x + block.ls_1(self._output(attend(self._query(querying), self._key(normed), self._value(normed))))
        return x + block.ls_2(self._narrow(self._activation(self._widen(block.ln_2(x)))))


class FrozenLinear:
    """A linear layer with constant weights, `weight * factor`, which uses oneDNN's packed kernel where that is faster.

    The weights are converted on first use. Setting `torch.backends.mkldnn.enabled` to False turns oneDNN off.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, factor: float = 1.0) -> None:
        self._source, self._factor, self._dtype = weight, factor, dtype
        self._bias = None if bias is None else bias.to(dtype)
        self._packs = weight.is_cpu and dtype == torch.float32 and weight.numel() >= SMALLEST_PACKED

    def __call__(self, x: Tensor) -> Tensor:
        if self._packs and PREFERS_ONEDNN and torch.backends.mkldnn.enabled:
            return _PackedProduct.apply(x.to(self._dtype), self)
        return F.linear(x, self._weight, self._bias)

    def packed_product(self, x: Tensor) -> Tensor:
        """The layer's output by oneDNN, with no gradient."""
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self._bias, "none", [], "")  # noqa: SLF001

    @cached_property
    def transposed(self) -> "FrozenLinear":
        """The layer that maps an output gradient to the input gradient."""
        return FrozenLinear(self._source.T, None, self._dtype, self._factor)

    @cached_property
    def _weight(self) -> Tensor:
        with torch.inference_mode(False):  # the tensor is kept, and a later call may need a gradient through it
            return self._scaled().to(self._dtype)

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._scaled().contiguous())  # noqa: SLF001

    def _scaled(self) -> Tensor:
        return self._source if self._factor == 1 else self._source * self._factor


class _PackedProduct(torch.autograd.Function):
    """Adds a backward pass to oneDNN's packed product, which has none."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, layer: FrozenLinear) -> Tensor:
        return layer.packed_product(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, FrozenLinear], output: Tensor) -> None:
        ctx.layer = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed(gradient), None
