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
from torch import Tensor, nn
from yacs.config import CfgNode

from fed import ADAPTER_REGISTRY, Backbone, Batch, Classes, Datum, Deployed, Prompt, Readings, Stream, Trainer
from fed.data.streams import Example
from fed.federation.client import Client
from fed.federation.trainer_pool import TrainerPool
from fed.testing.contract import Contract, Train
from fed.testing.tiny import CLASSES, make_deployed, make_hook, make_stream, random_batch, stored_tensors
from fed.testtime.hook import Hook
from fed.testtime.models import model_of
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


class _Biased(Trainer):
    """A prompt, and logits of its own that add a bias for each class."""

    def build(self) -> None:
        self.ctx = nn.Parameter(torch.zeros(4, self.clip.text.width))
        self.bias = nn.Parameter(torch.zeros(len(CLASSES)))

    def prompt(self, classes: Classes) -> Prompt:
        return Prompt(self.ctx, classes.names)

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        return super().logits(classes, batch) + self.bias


def with_own_logits(model: Deployed, bias: Tensor) -> Deployed:
    """The same client after a trainer that adds `bias` to the logits of its prompts."""
    pool = TrainerPool(_Biased(model.clip, CfgNode()), "federated")
    states = {which: {"ctx": model.prompt(which).context, "bias": bias} for which in ("global", "local")}
    trained = {which: model_of(pool, state, model.classes) for which, state in states.items()}
    return replace(model, models={**model.models, **trained})


def calibrated(hook: Hook, model: Deployed) -> Deployed:
    return replace(model, calibration=hook.calibration(model, random_batch(model.clip), torch.arange(7) % 3))


def predicted(hook: Hook, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
    """`Hook.run`, after the exchange of an adapter that shares, in which this client is alone."""
    received = hook.combine({"0": hook.share(model, stream)})["0"] if hook.shares else {}
    return hook.run(replace(model, received=received), stream)


class AdapterContract(Contract):
    """Tests that a test-time adapter is scored fairly, on a tiny random CLIP and generated images.

    The adapter must have no way to reach a test label, and must leave the prompts and CLIP unchanged. Its predictions
    on a stream must not depend on earlier streams. To run these tests, import `fed.testing.TestContract`.
    """

    @pytest.fixture
    def model(self, clip: Backbone, adapter: str) -> Deployed:
        return calibrated(make_hook(adapter), make_deployed(clip))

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
        given, run = [], Hook.run

        def record(hook: Hook, *arguments: Any) -> object:
            given.append(arguments)
            return run(hook, *arguments)

        monkeypatch.setattr(Hook, "run", record)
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
        new, readings = predicted(hook, model, stream)
        predicted(hook, model, other)
        reset, readings_again = predicted(hook, model, stream)
        assert torch.equal(reset, new)
        assert readings_again == readings
        torch.testing.assert_close(new.sum(1), torch.ones(len(stream)))
        torch.testing.assert_close((prompts(), model.clip.model.state_dict()), (before, weights), rtol=0, atol=0)
        assert all(context.grad is None for context in prompts())

    def test_it_follows_a_trainers_own_logits(self, model: Deployed, stream: Stream, adapter: str) -> None:
        hook, found = make_hook(adapter), []
        for favoured in (1, 2):
            biased = with_own_logits(model, 1e4 * torch.eye(len(CLASSES))[favoured])
            found.append(predicted(hook, calibrated(hook, biased), stream)[0].argmax(1))
        uses_only_clip = torch.equal(predicted(hook, model, stream)[0].argmax(1), found[0]) and torch.equal(*found)
        assert uses_only_clip or (found[0] != found[1]).float().mean() > 0.5

    def test_switched_off_it_predicts_as_the_trainer_does(self, model: Deployed, stream: Stream, adapter: str) -> None:
        if (options := ADAPTER_REGISTRY.get(adapter).switched_off) is None:
            pytest.skip(f"{adapter} declares no switched_off")
        hook, stream = make_hook(adapter, **options), Stream(stream.pictures, stream.encode, seed=1, views=1)
        by_prompt = model.logits(stream)
        biased = with_own_logits(model, -by_prompt.mean(0))
        expected = biased.logits(stream).argmax(1)
        assert not torch.equal(expected, by_prompt.argmax(1))
        assert torch.equal(predicted(hook, calibrated(hook, biased), stream)[0].argmax(1), expected)

    def test_it_asks_for_no_more_than_its_needs(self, model: Deployed, stream: Stream, adapter: str) -> None:
        hook = make_hook(adapter)
        if (needs := hook.needs) is None:
            pytest.skip(f"{adapter} declares no needs")

        def reduced(whole: Any) -> Any:
            features = whole.class_features if "class_features" in needs else None
            without_prompt = types.SimpleNamespace(logits=whole.logits, prompt=None, class_features=features)
            return whole if "prompt" in needs else without_prompt

        bare = {which: reduced(model.models[which]) for which in ({"global"} & {*needs}) | {"local"}}
        bare["clip"] = model.models["clip"]
        found = predicted(hook, calibrated(hook, replace(model, models=bare)), stream)[0]
        torch.testing.assert_close(found, predicted(hook, model, stream)[0])

    def test_work_kept_from_a_clients_other_streams_changes_nothing(
        self, model: Deployed, stream: Stream, adapter: str
    ) -> None:
        known: Tensors = {}
        hook = make_hook(adapter)
        for pictures in (stream.pictures[:1], [*stream.pictures[4:14]] * 2, stream.pictures):
            kept, _ = predicted(hook, model, Stream(pictures, stream.encode, 1, 20, known))
            torch.testing.assert_close(
                kept, predicted(hook, model, Stream(pictures, stream.encode, 1, 20))[0], rtol=0, atol=1e-3
            )
