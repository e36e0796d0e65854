"""One trainer's stages in a run: train, personalise and score."""

from dataclasses import dataclass
from pathlib import Path

from PIL.Image import Resampling
from yacs.config import CfgNode

from fed._config import names, node
from fed._errors import UserError
from fed._registry import ADAPTER_REGISTRY, TRAINER_REGISTRY
from fed._seeding import seeded_torch
from fed.clip._backbone import Backbone
from fed.clip._features import ImageFeatures
from fed.data._views import Augmentation
from fed.evaluation._protocols import Federation
from fed.evaluation._scoring import Scores, TestedClient, Testing
from fed.federation._client import Client, Common
from fed.federation._loop import Round, Schedule, rounds_done, run_rounds
from fed.federation._messages import InProcess, Message
from fed.federation._model import Model
from fed.federation._optimisation import Optimisation, rates
from fed.federation._server import FedAvg
from fed.testtime._hook import Hook, clip_prompt

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Row:
    """A line of the table."""

    name: str
    personalised: bool = False
    adapter: str = ""


def trainer_names(cfg: CfgNode) -> list[str]:
    """Those compared, and last the named one. Trainers that train alike count once."""
    by_training: dict[str, str] = {}
    for name in [*names(cfg.TRAINER.COMPARE), cfg.TRAINER.NAME]:
        trained = TRAINER_REGISTRY.get(name).trains_as or name
        by_training.pop(trained, None)
        by_training[trained] = name
    return list(by_training.values())


def mode_of(cfg: CfgNode, name: str) -> str:
    return (name == cfg.TRAINER.NAME and cfg.FED.MODE) or TRAINER_REGISTRY.get(name).mode


class Method:
    """Making one checks the trainer against the data and the adapters, and writes nothing to the run folder."""

    def __init__(
        self, cfg: CfgNode, name: str, clip: Backbone, features: ImageFeatures, federation: Federation
    ) -> None:
        kind = TRAINER_REGISTRY.get(name)
        self._cfg, self._federation, self._mode = cfg, federation, mode_of(cfg, name)
        self.name = _row_name(kind.trains_as or name, self._mode, kind.mode)
        with seeded_torch(cfg.SEED, "initialisation"):
            self._model = Model(kind(clip, node(cfg, kind._node())).to(clip.device), self._mode)
        self._common = Common(self._model, features, _optimisation(cfg), cfg.SEED, _augmentation(cfg, clip))
        self._server = FedAvg(self._model.initial_shared, by_size=cfg.FED.WEIGHTS == "size")
        self.trains = bool(self._model.parameters)
        self.reads_training_features = self.trains and not self._common.augmentation

        # Fine-tuning and adapters follow the named trainer only; those it is compared with stand as trained.
        is_named = name == cfg.TRAINER.NAME
        self.personalises = is_named and self.trains and cfg.FED.FINETUNE_EPOCHS > 0
        adapters = {adapter: ADAPTER_REGISTRY.get(adapter) for adapter in names(cfg.TTA.METHODS) if is_named}
        self._hooks = {adapter: Hook(made, node(cfg, made._node())) for adapter, made in adapters.items()}
        self.rows = [Row(self.name)]
        self.rows += [Row(f"{self.name}+FT", personalised=True)] if self.personalises else []
        self.rows += [Row(adapter, self.personalises, adapter) for adapter in self._hooks]
        self._try_out(clip)

    def attach(self, run_folder: Path) -> None:
        """Make the clients, who keep their files in the run folder."""
        federation, folder = self._federation, run_folder / self.name
        testing = Testing(self._hooks, self._cfg.TTA.VIEWS, self._cfg.OPTIM.LR)
        self._checkpoint = folder / CHECKPOINT
        self._clients = self._training_clients = InProcess(
            {
                name: TestedClient(
                    name, train, federation.classes, self._common, folder / "clients" / name, streams, testing
                )
                for (name, train), streams in zip(federation.train.items(), federation.streams.values(), strict=True)
            }
        )
        if self._mode == "centralised":
            pooled = [example for train in federation.train.values() for example in train]
            client = Client("all", pooled, federation.classes, self._common, folder / "clients" / "all")
            self._training_clients = InProcess({"all": client})

    def is_trained(self, run_folder: Path) -> bool:
        return not self.trains or rounds_done(run_folder / self.name / CHECKPOINT) == len(self._schedule().rates)

    def train(self) -> list[Round]:
        return run_rounds(self._server, self._training_clients, self._schedule(), self._checkpoint)

    def personalise(self) -> None:
        fed = self._cfg.FED
        lr = self._cfg.OPTIM.LR if fed.FINETUNE_LR < 0 else fed.FINETUNE_LR
        self._ask("personalise", "Fine-tuning", epochs=fed.FINETUNE_EPOCHS, lr=lr)

    def score(self, row: Row) -> dict[str, Scores]:
        replies = self._ask("score", row.name, row=row.name, personalised=row.personalised, adapter=row.adapter)
        return {client: reply.values for client, reply in replies.items()}

    def _ask(self, verb: str, label: str, **values: object) -> dict[str, Message]:
        messages = {client: Message(self._server.send(client), values) for client in self._clients.clients}
        return self._clients.call(verb, messages, label)

    def _schedule(self) -> Schedule:
        cfg, optim = self._cfg, self._cfg.OPTIM
        rounds, epochs = (optim.MAX_EPOCH, 1) if self._mode == "centralised" else (cfg.FED.ROUNDS, cfg.FED.LOCAL_EPOCHS)
        return Schedule(
            rates(optim.LR, rounds, optim.LR_SCHEDULER, optim.WARMUP_EPOCH, optim.WARMUP_CONS_LR),
            cfg.SEED,
            epochs,
            cfg.FED.FRACTION if self._mode == "federated" else 1.0,
            cfg.FED.CHECKPOINT_SECONDS,
        )

    def _try_out(self, clip: Backbone) -> None:
        """Score one image, so that a class name that is too long is met before any long work."""
        model, classes = self._model, self._federation.classes
        state = model.initial_shared | model.initial_personal
        example = next(iter(self._federation.train.values()))[0]
        model.logits(state, classes, self._common.features([example.picture]))
        if self._hooks:
            if model.prompt(state, classes) is None:
                raise UserError(
                    f"{self.name} has no single prompt for {', '.join(self._hooks)} to start from; "
                    "set TTA.METHODS to '', or use a trainer that has one"
                )
            clip.text.encode(clip_prompt(clip, classes.template, classes.names))


def _row_name(name: str, mode: str, usual_mode: str) -> str:
    if mode == usual_mode:
        return name
    return f"Fed{name}" if mode == "federated" else f"{name} ({mode})"


def _optimisation(cfg: CfgNode) -> Optimisation:
    optim, loader = cfg.OPTIM, cfg.DATALOADER.TRAIN_X
    return Optimisation(optim.NAME, optim.MOMENTUM, optim.WEIGHT_DECAY, loader.BATCH_SIZE, loader.DROP_LAST)


def _augmentation(cfg: CfgNode, clip: Backbone) -> Augmentation | None:
    crop, flip = (name in cfg.INPUT.TRANSFORMS for name in ("random_resized_crop", "random_flip"))
    resampling = Resampling.BILINEAR if clip._preprocessing["interpolation"] == "bilinear" else Resampling.BICUBIC
    return Augmentation(cfg.INPUT.RRCROP_SCALE if crop else None, flip, resampling) if crop or flip else None
