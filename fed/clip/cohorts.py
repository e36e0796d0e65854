"""Many clients in one call of the text tower.

One client's step is too small to fill a GPU. So a client's work is a generator that pauses where it needs the tower,
and `together` serves all who are waiting with one forward and one backward pass. Each keeps its own loop, loss,
optimiser and random generator, and reads as if it ran alone.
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
    """`use` the prompt's class features. Any gradient that it leaves on them then flows on to the prompt."""
    result = use((yield prompt))
    yield prompt
    return result


def wait_for_others() -> Routine[None]:
    yield None


def alone(text: TextEncoder, routine: Routine[Result]) -> Result:
    return together(text, [routine])[0]


def together(text: TextEncoder, routines: Sequence[Routine[Result]]) -> list[Result]:
    tasks = [_Task(routine, has_company=len(routines) > 1) for routine in routines]
    with ExitStack() as ending:
        for task in tasks:
            ending.callback(task.close)
        while unfinished := [task for task in tasks if not task.is_done]:
            for task in unfinished:
                task.resume()
            while asking := {task: task.prompt for task in unfinished if task.prompt is not None}:
                _serve(text, asking)
    return [task.result for task in tasks]


def _serve(text: TextEncoder, asking: "dict[_Task[Result], Prompt]") -> None:
    with torch.enable_grad():
        features = text.encode_each(list(asking.values()))
    leaves = [one.detach().requires_grad_(one.requires_grad) for one in features]
    for task, leaf in zip(asking, leaves, strict=True):
        task.resume(leaf)
    if used := {one: leaf.grad for one, leaf in zip(features, leaves, strict=True) if leaf.grad is not None}:
        torch.autograd.backward(list(used), list(used.values()))
    for task in asking:
        task.resume()


class _Ambient(NamedTuple):
    """What torch keeps globally, and a paused routine may have changed."""

    has_gradients: bool
    cpu_random: Tensor
    gpu_random: Tensor | None

    @classmethod
    def now(cls) -> "_Ambient":
        gpu_random = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(torch.is_grad_enabled(), torch.get_rng_state(), gpu_random)

    def restore(self) -> None:
        torch.set_grad_enabled(self.has_gradients)
        torch.set_rng_state(self.cpu_random)
        if self.gpu_random is not None:
            torch.cuda.set_rng_state(self.gpu_random)


class _Task(Generic[Result]):
    result: Result

    def __init__(self, routine: Routine[Result], has_company: bool) -> None:
        self._routine, self._ambient = routine, _Ambient.now()
        self._turn = self._in_own_ambient if has_company else nullcontext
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
    def _in_own_ambient(self) -> Iterator[None]:
        outer = _Ambient.now()
        self._ambient.restore()
        try:
            yield
        finally:
            self._ambient = _Ambient.now()
            outer.restore()
