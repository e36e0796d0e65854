"""Sets up `--trainer Federated`: builds and checks an instance of the user's Dassl trainer for each client."""

import io
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from dassl.engine import TRAINER_REGISTRY as HOST_TRAINERS
from dassl.engine import TrainerX
from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.clip.features import ImageFeatures
from fed.data.streams import Example
from fed.evaluation.federation import ClientData, Federation
from fed.evaluation.scoring_client import ScoringClient
from fed.federation.trainer import Classes, Trainer
from fed.federation.trainer_pool import TrainerPool
from fed.interop.instance import Instance, SharedWeights, stand_ins
from fed.interop.wrapped import Federated, WrappedClient, WrappedPool
from fed.runs.lineup import mode_of, rounds_of
from fed.runs.local_clients import LocalClients
from fed.runs.method import Method
from fed.settings.stages import WRAPPED_PREFIX, code_key
from fed.settings.values import Values, changed, node
from fed.utils.code import code_hash
from fed.utils.errors import UserError, unknown
from fed.utils.progress import progress
from fed.utils.seeding import seeded_torch

_REPLACED_HOOKS = ("train", "before_train", "after_epoch", "after_train", "test")
_ROUNDING = 2e-3  # how far fp16 rounding may move a cosine similarity
_RESUME_NOTE = "resumed after round {}, so any of its state that is not a tensor was reset."


@dataclass(frozen=True)
class Host:
    """The config and datasets from the host, which is the train.py of the user's CoOp checkout."""

    cfg: CfgNode
    settings: Values  # the values in `cfg` that the wrapped trainer reads and fedprompt does not
    datasets: Mapping[str, tuple[str, Any]]  # each dataset's registered name and object, by its title


def wrapped_clients(
    host: Host, cfg: CfgNode, name: str, clip: Backbone, features: ImageFeatures, federation: Federation
) -> LocalClients:
    """The counterpart of `LocalClients.of_trainer` for the Dassl trainer that FED.TRAINER names."""
    _check(cfg, name)
    with seeded_torch(cfg.SEED, "initialisation"):
        trainer = Federated(clip, node(cfg, Federated.config_node()))
        trainer.round = trainer.rounds = rounds_of(cfg, name)
        instances = _build_instances(host, cfg, trainer, federation)

    def make_pool(trainer: Trainer, mode: str, chunk: int) -> TrainerPool:
        return WrappedPool(trainer, mode, chunk or host.cfg.DATALOADER.TEST.BATCH_SIZE)

    def make_client(client: str, *arguments: Any) -> ScoringClient:
        return WrappedClient(trainer, instances[client], client, *arguments)

    title = f"Dassl {cfg.FED.TRAINER}"
    code = {code_key(WRAPPED_PREFIX + "trainer", cfg.FED.TRAINER): code_hash(HOST_TRAINERS.get(cfg.FED.TRAINER))}
    settings = host.settings | code
    method = Method(cfg, name, trainer.to(clip.device), title=title, make_pool=make_pool, own_settings=settings)
    first, instance = next(iter(instances.items()))
    features = features.with_pixels_by(instance.preprocess)
    with trainer.acting_as(instance):
        trainer.is_plain_context = _is_plain_context(method, trainer, federation.clients[first], features)
    clients = LocalClients(cfg, method, federation, features, make_client, _RESUME_NOTE)
    with trainer.acting_as(instance):
        for classes in federation.class_lists():
            clients.check_adapters(classes)
    return clients


def _build_instances(host: Host, cfg: CfgNode, trainer: Federated, federation: Federation) -> dict[str, Instance]:
    """Build an instance for each client. `trainer` gets copies of their parameters, and a scorer per held-out set."""
    weights, instances = SharedWeights(), dict[str, Instance]()

    def build(title: str, classes: Classes, examples: Sequence[Example]) -> Instance:
        with redirect_stdout(io.StringIO()) if instances else nullcontext():  # show only the first one's output
            return Instance(_instance_config(host, cfg, title), classes.names, examples, weights)

    for name, data in progress(f"Building {cfg.FED.TRAINER}", "client", federation.clients.items(), delay=2):
        instances[name] = build(data.dataset, data.classes, _in_listed_order(host, data))
    first = next(iter(instances.values()))
    if not first.parameters:
        raise UserError(f"{first.name} registers no optimiser, so there is nothing to federate; run it by itself")
    trainer.mirror(first)
    for test in federation.held_out:
        trainer.scorers[test.classes] = build(test.dataset, test.classes, stand_ins(len(test.classes.names)))
    for other in (*instances.values(), *trainer.scorers.values()):
        _require_same_shapes(first, other)
    kind = HOST_TRAINERS.get(first.name)
    if own := [hook for hook in _REPLACED_HOOKS if getattr(kind, hook) is not getattr(TrainerX, hook)]:
        trainer.notes.append(f"its own {', '.join(own)} did not run, since the round loop takes their place.")
    return instances


def _instance_config(host: Host, cfg: CfgNode, title: str) -> CfgNode:
    values = {
        "TRAINER.NAME": cfg.FED.TRAINER,
        "DATASET.NAME": host.datasets[title][0],
        "SEED": cfg.SEED,
        "OPTIM.MAX_EPOCH": cfg.FED.ROUNDS * cfg.FED.LOCAL_EPOCHS,
        # Dassl's warm-up and checkpoint loader fail on current torch, so we set learning rates and load weights.
        "OPTIM.WARMUP_EPOCH": -1,
        "OPTIM.LR_SCHEDULER": "single_step",
        "MODEL.INIT_WEIGHTS": "",
    }
    return changed(host.cfg, values)


@torch.no_grad()
def _is_plain_context(method: Method, trainer: Federated, data: ClientData, features: ImageFeatures) -> bool:
    """Whether the trainer is only a CoOp-style context, which adapters that tune a prompt need.

    It must have one tensor, and using that tensor as a context before the class names must give the trainer's logits.
    """
    clip, pool, is_plain = trainer.clip, method.pool, False
    batch = features.batch([example.picture for example in data.train[:4]])
    with seeded_torch("probe"):
        moved = {key: tensor + 0.02 * torch.randn_like(tensor) for key, tensor in pool.initial_state.items()}
    its_own = pool.logits(moved, data.classes, batch)
    if method.hooks and (prompt := trainer.as_context(data.classes)):
        is_plain = bool((clip.logits(batch.features, prompt) - its_own).abs().max() < _ROUNDING * clip.logit_scale)
    pool.load(pool.initial_state)
    return is_plain


def _in_listed_order(host: Host, data: ClientData) -> list[Example]:
    """The client's training images in the dataset's order, so that Dassl's samplers shuffle them as in its own run."""
    places = {item.impath: place for place, item in enumerate(host.datasets[data.dataset][1].train_x)}
    return sorted(data.train, key=lambda one: places.get(_path(one), len(places)))


def _path(example: Example) -> str | None:
    return example.picture.source if isinstance(example.picture.source, str) else None


def _check(cfg: CfgNode, name: str) -> None:
    wrapped = cfg.FED.TRAINER
    if wrapped not in HOST_TRAINERS.registered_names():
        raise unknown("Dassl trainer (FED.TRAINER)", wrapped, HOST_TRAINERS.registered_names())
    kind = HOST_TRAINERS.get(wrapped)
    if not (isinstance(kind, type) and issubclass(kind, TrainerX)):
        raise UserError(f"FED.TRAINER {wrapped} does not extend Dassl's TrainerX; run it with --trainer {wrapped}")
    if mode_of(cfg, name) == "centralised":
        raise UserError(f"{name} has no centralised mode; drop FED.MODE, or run --trainer {wrapped} by itself")


def _require_same_shapes(one: Instance, other: Instance) -> None:
    shapes = [{name: tensor.shape for name, tensor in instance.parameters.items()} for instance in (one, other)]
    if unlike := shapes[0].items() ^ shapes[1].items():
        raise UserError(
            f"the shape of {one.name}'s {min(unlike)[0]} depends on the classes or images that it is built on, so it "
            "cannot be averaged; use a protocol whose clients share one class list, or a context for all classes"
        )
