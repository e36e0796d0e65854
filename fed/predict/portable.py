"""A trained model with all that it takes to use it, bar CLIP's weights. An export is this in one file."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.evaluation.scoring import mean_state
from fed.federation.trainer import Classes
from fed.federation.trainer_pool import TrainerPool
from fed.runs.method import mode_of, trainer_names
from fed.runs.stored import StoredRun
from fed.settings.config import WRAPPER
from fed.settings.keys import default_values
from fed.settings.registry import TRAINER_REGISTRY
from fed.settings.values import Values, method_node, names, nest, node
from fed.utils.errors import UserError
from fed.utils.seeding import seeded_torch
from fed.utils.tensor_files import Tensors, read_tensors, under, write_tensors

# Besides the trainer's own keys, those that scoring and the adapters read.
_KEPT = ("SEED", "MODEL.PRECISION", "OPTIM.", "DATALOADER.TRAIN_X.", "TTA.")
_STATES = "trained", "personalised", "calibrations"


@dataclass(frozen=True)
class PortableModel:
    trainer: str  # its registered name
    method: str  # its row in the run's table
    mode: str
    values: Values
    trained_classes: list[str]
    classes: list[str]
    template: str
    backbone: str
    backbone_identity: str
    client: str = ""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    trained: Tensors = field(default_factory=dict)  # the whole model after the last round
    personalised: Tensors = field(default_factory=dict)  # and after fine-tuning, if there was any
    calibrations: Tensors = field(default_factory=dict)  # what adapters kept of the client's training images

    @classmethod
    def outline(cls, run: StoredRun, method: str, client: str) -> "PortableModel":
        """With no tensors yet, since it takes the backbone to put those together."""
        method, client = run.method(method), client and run.client(client)
        if run.values["FED.TRAINER"] and run.record["methods"][method] == f"TRAINER.{WRAPPER.upper()}":
            raise UserError(f"{method} is a trainer of Dassl's, which only CoOp runs; export it with --format coop")
        for name in names(run.values["TRAINER.ROWS"]) or [run.values["TRAINER.NAME"]]:
            _require_trainer(name)
        cfg = nest(run.values)
        trainer = dict(zip(run.record["methods"], trainer_names(cfg), strict=True))[method]
        own = run.record["methods"][method]
        values = {key: value for key, value in run.values.items() if key.startswith(_KEPT) or method_node(key) == own}
        values |= {"FED.WEIGHTS": cfg.FED.WEIGHTS}
        everything = run.all_classes()
        classes = run.classes(client) if client else run.global_classes()
        about = trainer, method, mode_of(cfg, trainer), values, list(everything.names), list(classes.names)
        return cls(*about, classes.template, run.backbone, run.record["settings"]["backbone"], client)

    @classmethod
    def read(cls, file: Path) -> "PortableModel":
        cure = "export it again, or give a run folder"
        tensors, record = read_tensors(file, cure=cure)
        if "backbone_identity" not in record:
            raise UserError(f"{file} is no export; give a run folder, or a file that `fedprompt export` wrote")
        _require_trainer(record["trainer"])
        known: dict[str, Any] = {one.name: record[one.name] for one in fields(cls) if one.name in record}
        known |= {state: under(f"{state}/", tensors) for state in _STATES}
        return cls(**known)

    def write(self, file: Path) -> None:
        record = dict(vars(self))
        states = {state: record.pop(state) for state in _STATES}
        tensors = {f"{state}/{name}": tensor for state, of in states.items() for name, tensor in of.items()}
        write_tensors(file, tensors, record)

    def build(self, clip: Backbone, cfg: CfgNode) -> TrainerPool:
        kind = TRAINER_REGISTRY.get(self.trainer)
        with seeded_torch(cfg.SEED, "initialisation"):
            trainer = kind(clip, node(cfg, kind.config_node()), tuple(self.trained_classes)).to(clip.device)
        return TrainerPool(trainer, self.mode, cfg.DATALOADER.CHUNK)

    def filled(self, run: StoredRun, model: TrainerPool) -> "PortableModel":
        """With the tensors that the run's evaluator used."""
        about = replace(self, preprocessing=model.trainer.clip.preprocessing)
        if not model.parameters:
            return replace(about, trained=model.initial_shared | model.initial_personal)
        if run.record.get("role") == "server" and (self.client or model.initial_personal):
            raise UserError(f"what {self.method} keeps for a client stays at its site; use that site's run folder")
        if model.has_personal_parameters and not self.client:
            raise UserError(f"{self.method} has no global model; name one with --client: {run.choice_of_clients()}")
        state, progress = run.checkpoint(self.method)
        server = model.server(self.values["FED.WEIGHTS"] == "size", self.values["SEED"])
        server.restore(state)

        def personal(client: str) -> Tensors:
            rounds = progress["clients"].get(client, 0)
            return model.initial_personal and model.initial_personal | run.personal(self.method, client, rounds)

        if self.client:
            trained = server.deploy(self.client) | personal(self.client)
            place = self.method, self.client
            return replace(
                about, trained=trained, personalised=run.personalised(*place), calibrations=run.calibrations(*place)
            )
        return replace(about, trained=server.shared | mean_state(model, list(map(personal, run.record["clients"]))))

    def whose(self) -> str:
        tuned = ", fine-tuned" if self.personalised else ""
        return f"{self.method}, " + (f"the model of client {self.client}{tuned}" if self.client else "the global model")

    def config(self, changes: Values) -> CfgNode:
        return nest(default_values() | self.values | changes)

    def classes_for(self, classnames: list[str], template: str) -> Classes:
        return Classes(tuple(classnames or self.classes), template or self.template)

    def check_fit(self, model: TrainerPool, source: Path) -> None:
        def shapes(state: Tensors) -> dict[str, torch.Size]:
            return {name: tensor.shape for name, tensor in state.items()}

        if any(state and shapes(state) != shapes(model.trainer.state_dict()) for state in (self.trained, self.own)):
            raise UserError(f"the tensors in {source} do not fit {self.trainer}; use the code that it was trained with")

    @property
    def own(self) -> Tensors:
        return self.personalised or self.trained


def _require_trainer(name: str) -> None:
    if name not in TRAINER_REGISTRY.registered_names():
        raise UserError(f"the trainer {name} is not registered; name its file with --import")
