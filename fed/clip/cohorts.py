"""Lets many clients share one call of the text tower.

One client's step is too small to fill a GPU. So a client's work is written as a `Routine`: a generator that yields
a prompt when it needs class features. `together` serves all waiting routines with one forward and one backward pass.
Each routine keeps its own loop, loss, optimiser and random state, and is written as if it ran alone.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fed.clip.text import Prompt, TextEncoder

Result = TypeVar("Result")
Routine = Generator[Prompt | None, Any, Result]


def through_tower(prompt: Prompt, use: Callable[[Tensor], Result]) -> Routine[Result]:
    """Call `use` on the prompt's class features, [C, E] or [B, C, E], and return its result.

    If `use` calls `backward`, the gradient has reached the prompt's tensors by the time this returns.
    """
    features = yield prompt
    result = use(features)
    yield prompt  # wait for the shared backward pass
    return result


def wait_for_others() -> Routine[None]:
    """Pause until every other routine has also paused here, or has finished."""
    yield None


def alone(text: TextEncoder, routine: Routine[Result]) -> Result:
    """Run one routine to its end, and return its result."""
    return together(text, [routine])[0]


def together(text: TextEncoder, routines: Sequence[Routine[Result]]) -> list[Result]:
    """Run the routines to their ends, encoding their prompts in shared calls. Returns their results in order."""
    tasks = [_Task(routine, has_company=len(routines) > 1) for routine in routines]
    with ExitStack() as ending:
        for task in tasks:
            ending.callback(task.close)
        while unfinished := [task for task in tasks if not task.is_done]:
            for task in unfinished:
                task.resume()
            while waiting := {task: task.prompt for task in unfinished if task.prompt is not None}:
                _serve(text, waiting)
    return [task.result for task in tasks]


def _serve(text: TextEncoder, waiting: "dict[_Task[Result], Prompt]") -> None:
    """One forward pass for all waiting tasks, then each task's own loss, then one backward pass."""
    with torch.enable_grad():
        features = text.encode_each(list(waiting.values()))
    leaves = [output.detach().requires_grad_(output.requires_grad) for output in features]
    for task, leaf in zip(waiting, leaves, strict=True):
        task.resume(leaf)
    if used := {output: leaf.grad for output, leaf in zip(features, leaves, strict=True) if leaf.grad is not None}:
        torch.autograd.backward(list(used), list(used.values()))
    for task in waiting:
        task.resume()


class _TorchState(NamedTuple):
    """Torch's global gradient mode and random state, of which each routine needs its own copy."""

    has_gradients: bool
    cpu_random: Tensor
    gpu_random: Tensor | None

    @classmethod
    def now(cls) -> "_TorchState":
        gpu_random = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(torch.is_grad_enabled(), torch.get_rng_state(), gpu_random)

    def restore(self) -> None:
        torch.set_grad_enabled(self.has_gradients)
        torch.set_rng_state(self.cpu_random)
        if self.gpu_random is not None:
            torch.cuda.set_rng_state(self.gpu_random)


class _Task(Generic[Result]):
    """A running routine. `prompt` is what it is waiting to have encoded, if anything."""

    result: Result

    def __init__(self, routine: Routine[Result], has_company: bool) -> None:
        self._routine, self._state = routine, _TorchState.now()
        self._turn = self._in_own_state if has_company else nullcontext
        self.prompt: Prompt | None = None
        self.is_done = False

    def resume(self, features: Tensor | None = None) -> None:
        with self._turn():
            try:
                self.prompt = self._routine.send(features)
            except StopIteration as end:
                self.prompt, self.result, self.is_done = None, end.value, True

    def close(self) -> None:
        with self._turn():
            self._routine.close()

    @contextmanager
    def _in_own_state(self) -> Iterator[None]:
        outer = _TorchState.now()
        self._state.restore()
        try:
            yield
        finally:
            self._state = _TorchState.now()
            outer.restore()
