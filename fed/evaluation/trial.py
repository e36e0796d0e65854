"""Finds out before training whether the adapters can follow a method."""

import logging
from dataclasses import replace

import torch

from fed.evaluation.federation import ClientData, Federation
from fed.evaluation.scoring import Evaluator
from fed.federation.trainer import Classes
from fed.testtime.deployed import Deployed
from fed.testtime.hook import Hook, UnfitError
from fed.testtime.stream import Stream

log = logging.getLogger(__name__)

_IMAGES = 8


def check_adapters(evaluator: Evaluator, classes: Classes, federation: Federation) -> None:
    """Raise UserError for an adapter that needs what the method lacks, by its `needs` or else by a trial."""
    pool, first = evaluator.setup.pool, next(iter(federation.clients.values()))
    common = pool.global_state(pool.initial_shared, pool.initial_state, classes)
    model = evaluator.deployed(common, pool.initial_state, classes)
    model.class_features("clip")  # a class name may be too long for the template
    lacking = model.lacking()
    for hook in evaluator.hooks.values():
        hook.require(evaluator.method, lacking)
        if hook.needs is None and classes == first.classes and (lacking or not pool.scores_by_prompt):
            _try(evaluator, hook, model, first)


def _try(evaluator: Evaluator, hook: Hook, model: Deployed, client: ClientData) -> None:
    """Run the adapter on a few training images."""
    examples, setup = client.train[:_IMAGES], evaluator.setup
    stream = Stream([example.picture for example in examples], setup.features, setup.seed, views=2)
    labels = torch.tensor([example.label for example in examples], device=model.clip.device)
    try:
        model = replace(model, calibration=hook.calibration(model, stream.batch, labels))
        if hook.shares:
            model = replace(model, received=hook.combine({"0": hook.share(model, stream)})["0"])
        hook.run(model, stream)
    except UnfitError:
        raise
    except Exception:  # it may only need more images or a trained model. If not, the real run meets the same error
        log.debug(f"The trial of {hook.name} on {len(stream)} images failed", exc_info=True)
