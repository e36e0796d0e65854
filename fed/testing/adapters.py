"""The tests that every adapter must pass."""

import gc
import types
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from fed import Backbone, Datum, Deployed, Stream
from fed.data.streams import Example
from fed.federation.client import Client
from fed.testing.contract import Contract, Train
from fed.testing.tiny import make_deployed, make_hook, make_stream, random_batch, stored_tensors
from fed.testtime.hook import Hook
from fed.utils.files import build_folder
from fed.utils.tensor_files import Tensors

FINE_TUNED = ["FED.FINETUNE_EPOCHS", "1"]  # so that each client has a local prompt


def reachable(*roots: object) -> Iterable[object]:
    """Every object that can be reached from the roots by following references.

    The search stops at the backbone, and at classes, modules and functions, which refer to the whole program.
    """
    seen: dict[int, object] = {}
    waiting = list(roots)
    while waiting:
        one = waiting.pop()
        if id(one) not in seen and not isinstance(one, type | types.ModuleType | types.FunctionType | Backbone):
            seen[id(one)] = one
            waiting += gc.get_referents(one)
    return seen.values()


class AdapterContract(Contract):
    """Tests that a test-time adapter is scored fairly, on a tiny random CLIP and generated images.

    The adapter must have no way to reach a test label, and must leave the prompts and CLIP unchanged. Its predictions
    on a stream must not depend on earlier streams. To run these tests, import `fed.testing.TestContract`.
    """

    @pytest.fixture
    def model(self, clip: Backbone, adapter: str) -> Deployed:
        model, features = make_deployed(clip), random_batch(clip).features
        return replace(model, calibration=make_hook(adapter).calibration(model, features, torch.arange(7) % 3))

    @pytest.fixture
    def stream(self, clip: Backbone, images: Path, tmp_path: Path) -> Stream:
        return make_stream(clip, images, tmp_path)

    @pytest.fixture
    def trained(self, train: Train, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """A finished run with no adapter, which all adapters start from."""
        folder = tmp_path_factory.getbasetemp() / "contract-run"
        return build_folder(folder, lambda at: train(at, *FINE_TUNED))

    def test_it_sees_no_label_and_leaves_the_stored_prompts_alone(
        self, train: Train, trained: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, adapter: str
    ) -> None:
        given, run = [], Hook.running

        def record(hook: Hook, *arguments: Any) -> object:
            given.append(arguments)
            return run(hook, *arguments)

        monkeypatch.setattr(Hook, "running", record)
        train("after", *FINE_TUNED, "TTA.METHODS", adapter, "--model-dir", trained)
        assert len(given) == 3 * 4  # clients × streams
        kinds = set(map(type, reachable(given)))
        assert Stream in kinds
        assert not any(issubclass(kind, Example | Datum | Client) for kind in kinds)
        torch.testing.assert_close(stored_tensors(trained), stored_tensors(tmp_path / "after"), rtol=0, atol=0)

    def test_nothing_carries_over_from_one_stream_to_the_next(
        self, model: Deployed, stream: Stream, adapter: str
    ) -> None:
        def prompts() -> list[Tensor]:
            return [prompt.context for prompt in (model.global_prompt, model.local_prompt, model.clip_prompt)]

        before, weights = deepcopy(prompts()), deepcopy(model.clip.model.state_dict())
        hook, other = make_hook(adapter), Stream(stream.pictures[:-9:-1], stream.encode, 2, 4)
        new, readings = hook.run(model, stream)
        hook.run(model, other)
        reset, readings_again = hook.run(model, stream)
        assert torch.equal(reset, new)
        assert readings_again == readings
        torch.testing.assert_close(new.sum(1), torch.ones(len(stream)))
        torch.testing.assert_close((prompts(), model.clip.model.state_dict()), (before, weights), rtol=0, atol=0)
        assert all(context.grad is None for context in prompts())

    def test_work_kept_from_a_clients_other_streams_changes_nothing(
        self, model: Deployed, stream: Stream, adapter: str
    ) -> None:
        known: Tensors = {}
        hook = make_hook(adapter)
        for pictures in (stream.pictures[:1], [*stream.pictures[4:14]] * 2, stream.pictures):
            kept, _ = hook.run(model, Stream(pictures, stream.encode, 1, 20, known))
            torch.testing.assert_close(
                kept, hook.run(model, Stream(pictures, stream.encode, 1, 20))[0], rtol=0, atol=1e-3
            )
