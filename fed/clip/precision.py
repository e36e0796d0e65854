"""The precision of the towers' matrix products. Learned tensors and the towers' outputs are always fp32."""

from collections.abc import Callable

import torch
from torch import Tensor

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_LARGEST_GRADIENT = 16.0  # after scaling, as it enters a tower; far from both ends of fp16's range


def slow_precision(precision: str, device: torch.device) -> list[str]:
    """A list with one warning if this is half precision on a CPU that has no instructions for it, else empty."""
    if precision == "fp32" or device.type != "cpu":
        return []
    offered: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # older versions of torch lack it
    if any(has for instructions, has in offered.items() if instructions.endswith(precision)):
        return []
    return [f"MODEL.PRECISION is {precision}: on a CPU with no instructions for it, that is far slower than fp32."]


def run_tower(dtype: torch.dtype, device: torch.device, tower: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Call `tower(*inputs)` in `dtype`, and return fp32. `inputs` must include every tensor that needs a gradient."""
    if dtype == torch.float32:
        return tower(*inputs)
    scale: Tensor

    def magnify(gradient: Tensor) -> Tensor:
        nonlocal scale
        scale = _LARGEST_GRADIENT / gradient.abs().amax().clamp(min=1e-30)
        return gradient * scale

    # Small gradients vanish in fp16. The backward pass is linear, so we scale it at the tower's two ends, which needs
    # no GradScaler, skips no step and never waits for the device.
    is_scaled = dtype == torch.float16 and torch.is_grad_enabled()
    entering = list(inputs)
    for number, tensor in enumerate(inputs):
        if is_scaled and tensor is not None and tensor.requires_grad:
            entering[number] = alias = tensor.view_as(tensor)
            alias.register_hook(lambda gradient: gradient / scale)
    with torch.autocast(device.type, dtype):
        features = tower(*entering).float()
    if is_scaled and features.requires_grad:
        features.register_hook(magnify)
    return features
