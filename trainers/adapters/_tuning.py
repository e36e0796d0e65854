"""Gradient steps on a context at test time."""

from collections.abc import Callable

import torch
from torch import Tensor

from fed import Prompt


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def sgd_step(prompt: Prompt, loss: Callable[[Prompt], Tensor], lr: float) -> Prompt:
    """One plain SGD step. With a batch of contexts and a loss for each, every context takes its own step."""
    with torch.enable_grad():
        context = prompt.context.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(prompt.with_context(context)).sum(), context)
    return prompt.with_context(context.detach() - lr * gradient)


def copies(prompt: Prompt, count: int) -> Prompt:
    return prompt.with_context(prompt.context.expand(count, *prompt.context.shape))
