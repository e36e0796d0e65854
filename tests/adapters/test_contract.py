"""What holds for every adapter. Registering one enrols it here."""

import gc
import types
from copy import deepcopy

import pytest
import torch

from fed import ADAPTER_REGISTRY, Backbone, Datum, Stream
from fed.data._streams import Example
from fed.federation._client import Client
from fed.testtime._hook import Hook
from support import make_hook, stored_tensors

pytestmark = pytest.mark.parametrize("name", ADAPTER_REGISTRY.registered_names())


def reachable(*roots):
    """All the data that leads from these. Code is left out, since it leads to the whole program."""
    seen, waiting = {}, list(roots)
    while waiting:
        one = waiting.pop()
        if id(one) not in seen and not isinstance(one, type | types.ModuleType | types.FunctionType | Backbone):
            seen[id(one)] = one
            waiting += gc.get_referents(one)
    return seen.values()


def test_it_sees_no_label_and_leaves_the_stored_prompts_alone(train, tmp_path, monkeypatch, name):
    train("before", "TTA.METHODS", "")
    given, run = [], Hook.run
    monkeypatch.setattr(Hook, "run", lambda hook, *arguments: given.append(arguments) or run(hook, *arguments))
    train("after", "TTA.METHODS", name, "--model-dir", tmp_path / "before")
    assert len(given) == 3 * 4
    kinds = set(map(type, reachable(given)))
    assert Stream in kinds
    assert not any(issubclass(kind, Example | Datum | Client) for kind in kinds)
    torch.testing.assert_close(*(stored_tensors(tmp_path / one) for one in ("before", "after")), rtol=0, atol=0)


def test_nothing_carries_over_from_one_stream_to_the_next(model, stream, name):
    def prompts():
        return [prompt.context for prompt in (model.global_prompt, model.local_prompt, model.clip_prompt)]

    before, weights = deepcopy(prompts()), deepcopy(model.clip._model.state_dict())
    hook, other = make_hook(name), Stream(stream._pictures[:-9:-1], stream._encode, 2, 4)
    new, readings = hook.run(model, stream)
    hook.run(model, other)
    reset, readings_again = hook.run(model, stream)
    assert torch.equal(reset, new)
    assert readings_again == readings
    torch.testing.assert_close(new.sum(1), torch.ones(len(stream)))
    torch.testing.assert_close((prompts(), model.clip._model.state_dict()), (before, weights), rtol=0, atol=0)
    assert all(context.grad is None for context in prompts())


def test_work_kept_from_a_clients_other_streams_changes_nothing(model, stream, name):
    known, hook = {}, make_hook(name)
    for pictures in (stream._pictures[:1], stream._pictures[4:14] * 2, stream._pictures):
        kept, _ = hook.run(model, Stream(pictures, stream._encode, 1, 20, known))
        torch.testing.assert_close(kept, hook.run(model, Stream(pictures, stream._encode, 1, 20))[0], rtol=0, atol=1e-3)
