"""`--trainer Federated`: a user's own Dassl trainer in our round loop. It replaces the client's training, no more."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from dassl.engine import TRAINER_REGISTRY as HOST_TRAINERS
from dassl.engine import TrainerX
from torch import Tensor, nn
from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.clip.batch import Batch
from fed.clip.cohorts import Routine, wait_for_others
from fed.clip.features import ImageFeatures
from fed.clip.text import Prompt
from fed.data.streams import Example
from fed.evaluation.federation import ClientData, Federation
from fed.evaluation.scoring import Row, ScoringClient
from fed.federation.loop import Round, rounds_done
from fed.federation.messages import Message
from fed.federation.trainer import Classes, Trainer
from fed.federation.trainer_pool import TrainerPool
from fed.interop.instance import Instance, Pool, seed_python_and_numpy, stand_ins
from fed.runs.method import CHECKPOINT, Method, Scores, mode_of
from fed.runs.tensorboard import Tracker
from fed.settings.values import Values, changed
from fed.utils.errors import UserError, unknown
from fed.utils.progress import progress
from fed.utils.seeding import generator, seeded_torch
from fed.utils.tensor_files import Tensors

_BUFFER, _RANDOM = "buffer/", "random"
_REPLACED = ("train", "before_train", "after_epoch", "after_train", "test")
_ROUNDING = 2e-3  # of a cosine, in half precision


@dataclass(frozen=True)
class Host:
    """What the checkout's train.py would have given its trainer."""

    cfg: CfgNode
    settings: Values  # those of its keys that only that trainer reads
    datasets: Mapping[str, tuple[str, Any]]  # by title: the registered name, and the dataset


class Federated(Trainer):
    """The Dassl trainer that FED.TRAINER names, with an instance for each client."""

    needs = ("pixels",)
    defaults = {}

    def mirror(self, instance: Instance) -> None:
        """Its own parameters are fp32 copies of those that the instances train."""
        self.wrapped = nn.Module()
        for name, parameter in instance.parameters.items():
            *path, leaf = name.split(".")
            module = self.wrapped
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = module.get_submodule(part)
            module.register_parameter(leaf, nn.Parameter(parameter.detach().float().clone()))
        self.changed_buffers: Tensors = {}
        self.scorers: dict[Classes, Instance] = {}  # for the test sets that belong to no client
        self.acting: Instance | None = None  # that of the client whose turn it is
        self.is_plain_context = False

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        instance = self.acting or self.scorers[classes]
        instance.load(self.wrapped.state_dict(), self.changed_buffers)
        return instance.logits(batch.pixels)

    def prompt(self, classes: Classes) -> Prompt | None:
        return self.as_context(classes) if self.is_plain_context else None

    def as_context(self, classes: Classes) -> Prompt | None:
        context, *others = self.parameters()
        if others or context.ndim != 2 or context.shape[1] != self.clip.text.width:
            return None
        return Prompt(context, tuple(f"{name}." for name in classes.names))

    @contextmanager
    def acting_as(self, instance: Instance) -> Iterator[None]:
        self.acting = instance
        try:
            yield
        finally:
            self.acting = None


class _WrappedPool(TrainerPool):
    """Its personal tensors include whichever buffers training has changed."""

    trainer: Federated

    def personal(self) -> Tensors:
        return super().personal() | {_BUFFER + name: one for name, one in self.trainer.changed_buffers.items()}

    def load(self, state: Tensors) -> None:
        buffers = {name: tensor for name, tensor in state.items() if name.startswith(_BUFFER)}
        self.trainer.changed_buffers = {name.removeprefix(_BUFFER): tensor for name, tensor in buffers.items()}
        super().load({name: tensor for name, tensor in state.items() if name not in buffers})


class _WrappedClient(ScoringClient):
    def __init__(self, trainer: Federated, instance: Instance, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trainer, self._instance, self._epochs_done = trainer, instance, 0

    @property
    def personal(self) -> Tensors:
        return self._state.get().personal

    def fit(self, message: Message) -> Routine[Message]:
        self._epochs_done = (message.values["round"] - 1) * message.values["epochs"]
        return super().fit(message)

    def personalise(self, message: Message) -> Routine[Message]:
        self._epochs_done = 0
        return super().personalise(message)

    def validate(self, message: Message) -> Message:
        with self._trainer.acting_as(self._instance):
            return super().validate(message)

    def score(self, message: Message) -> Routine[Message]:
        with self._trainer.acting_as(self._instance):
            return (yield from super().score(message))

    def _train(
        self, epochs: int, lr: float, optimiser_state: Tensors, occasion: str, anchor: Tensors, model: TrainerPool
    ) -> Routine[tuple[float, Tensors]]:
        trainer, instance, common = self._trainer, self._instance, self.common
        instance.load(trainer.wrapped.state_dict(), trainer.changed_buffers)
        instance.restore_optimisers({key: slot for key, slot in optimiser_state.items() if key != _RANDOM})
        anchor = {name.removeprefix("wrapped."): tensor for name, tensor in anchor.items()}
        self.folder.mkdir(parents=True, exist_ok=True)
        with (
            seeded_torch(common.seed, "training", self.name, occasion),
            (self.folder / "log.txt").open("a", encoding="utf-8") as log,
            redirect_stdout(log),
        ):
            seed_python_and_numpy(generator(common.seed, "training", self.name, occasion))
            if int(self.name) == 0:  # it draws as Dassl's own training would, so that a lone client equals that
                torch.set_rng_state(optimiser_state.get(_RANDOM, instance.random_state))
            try:
                loss = instance.train(range(self._epochs_done, self._epochs_done + epochs), lr, common.prox_mu, anchor)
            except FloatingPointError:
                loss = math.nan
            kept = instance.optimiser_state() | {_RANDOM: torch.get_rng_state()}
        yield from wait_for_others()
        if not (math.isfinite(loss) and all(one.isfinite().all() for one in instance.parameters.values())):
            raise self._diverged(occasion, lr)
        trainer.wrapped.load_state_dict(instance.parameters)
        trainer.changed_buffers = instance.changed_buffers()
        return loss, kept


class WrappedMethod(Method):
    trainer: Federated

    def __init__(
        self, host: Host, cfg: CfgNode, name: str, clip: Backbone, features: ImageFeatures, federation: Federation
    ) -> None:
        self._host, self._pool = host, Pool()
        self._instances: dict[str, Instance] = {}
        _check(cfg, name)
        super().__init__(cfg, name, clip, features, federation)

    @property
    def settings(self) -> Values:
        return super().settings | self._host.settings

    @property
    def reads_training_features(self) -> bool:
        return False

    def train(self, tracker: Tracker) -> list[Round]:
        if 0 < (done := rounds_done(self._folder / CHECKPOINT)) < self.rounds:
            self.trainer.notes.append(f"resumed after round {done}, so any state of its that is no tensor began anew.")
        return super().train(tracker)

    def score_held_out(self, row: Row) -> Scores:
        self._model.has_personal_parameters = any(client.personal for client in self._clients.values())
        return super().score_held_out(row)

    def _build(self, kind: type[Trainer], clip: Backbone, options: CfgNode) -> Trainer:
        trainer, federation = Federated(clip, options), self._federation
        for name, data in progress(f"Building {self._cfg.FED.TRAINER}", "client", federation.clients.items(), delay=2):
            self._instances[name] = self._instance(data.dataset, data.classes, self._in_listed_order(data))
        first = next(iter(self._instances.values()))
        if not first.parameters:
            raise UserError(f"{first.name} registers no optimiser, so there is nothing to federate; run it by itself")
        trainer.mirror(first)
        for test in federation.held_out:
            trainer.scorers[test.classes] = self._instance(
                test.dataset, test.classes, stand_ins(len(test.classes.names))
            )
        for other in (*self._instances.values(), *trainer.scorers.values()):
            _require_same_shapes(first, other)
        kind_of_host = HOST_TRAINERS.get(first.name)
        if own := [hook for hook in _REPLACED if getattr(kind_of_host, hook) is not getattr(TrainerX, hook)]:
            trainer.notes.append(f"its own {', '.join(own)} did not run, since the round loop takes their place.")
        self._features = self._features.with_pixels_by(first.preprocess)
        return trainer

    def _title(self, name: str) -> str:
        return f"Dassl {self._cfg.FED.TRAINER}"

    def _new_model(self) -> TrainerPool:
        return _WrappedPool(
            self.trainer, self.mode, self._cfg.DATALOADER.CHUNK or self._host.cfg.DATALOADER.TEST.BATCH_SIZE
        )

    def _client(self, name: str, data: ClientData, folder: Path, in_memory: bool) -> ScoringClient:
        return _WrappedClient(self.trainer, self._instances[name], name, data, self._evaluator, folder, in_memory)

    def _try_out(self) -> None:
        """Adapters may follow a trainer whose one tensor, taken as a plain context, gives that trainer's logits."""
        name, data = next(iter(self._federation.clients.items()))
        clip, model = self.trainer.clip, self._model
        batch = self._features.batch([example.picture for example in data.train[:4]])
        with seeded_torch("probe"):
            start = model.initial_shared | model.initial_personal
            moved = {key: tensor + 0.02 * torch.randn_like(tensor) for key, tensor in start.items()}
        with self.trainer.acting_as(self._instances[name]), torch.no_grad():
            theirs = model.logits(moved, data.classes, batch)
            if self._hooks and (prompt := self.trainer.as_context(data.classes)):
                distance = (clip.logits(batch.features, prompt) - theirs).abs().max()
                self.trainer.is_plain_context = bool(distance < _ROUNDING * clip.logit_scale)
        model.load(start)
        for classes in self._federation.class_lists():
            self._check_adapters(start, classes)

    def _instance(self, title: str, classes: Classes, examples: Sequence[Example]) -> Instance:
        cfg = self._cfg
        values = {
            "TRAINER.NAME": cfg.FED.TRAINER,
            "DATASET.NAME": self._host.datasets[title][0],
            "SEED": cfg.SEED,
            "OPTIM.MAX_EPOCH": cfg.FED.ROUNDS * cfg.FED.LOCAL_EPOCHS,
            # We set the rates and load the weights: on current torch, Dassl's warm-up and its loader both fail.
            "OPTIM.WARMUP_EPOCH": -1,
            "OPTIM.LR_SCHEDULER": "single_step",
            "MODEL.INIT_WEIGHTS": "",
        }
        with redirect_stdout(io.StringIO()) if self._instances else nullcontext():  # they all print the same
            return Instance(changed(self._host.cfg, values), classes.names, examples, self._pool)

    def _in_listed_order(self, data: ClientData) -> list[Example]:
        """Dassl's samplers shuffle the dataset's own order."""
        places = {item.impath: place for place, item in enumerate(self._host.datasets[data.dataset][1].train_x)}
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
