"""One trainer's stages in a run: train, personalise and score."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean

from PIL.Image import Resampling
from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.clip.features import ImageFeatures
from fed.data.views import Augmentation
from fed.evaluation.federation import ClientData, Federation
from fed.evaluation.metrics import Score
from fed.evaluation.protocols import CLIENTS_WITH_OWN_CLASSES
from fed.evaluation.scoring import Evaluator, Row, ScoringClient, score_held_out
from fed.federation.client import Client, ClientSetup
from fed.federation.in_process import InProcess
from fed.federation.loop import Round, Schedule, rounds_done, run_rounds
from fed.federation.messages import Backend, Message
from fed.federation.optimisation import Optimisation, rates
from fed.federation.privacy import NoisyAvg, epsilon
from fed.federation.server import FedAvg
from fed.federation.trainer import Classes, Trainer
from fed.federation.trainer_pool import TrainerPool
from fed.runs.initial_weights import Start
from fed.runs.tensorboard import Tracker
from fed.settings.registry import ADAPTER_REGISTRY, TRAINER_REGISTRY
from fed.settings.values import Values, names, node
from fed.testtime.hook import Hook, clip_prompt
from fed.utils.errors import UserError
from fed.utils.files import read_json, write_json
from fed.utils.progress import progress
from fed.utils.seeding import seeded_torch
from fed.utils.tensor_files import Tensors

CHECKPOINT = "checkpoint.safetensors"

Scores = dict[str, dict[str, Score]]  # by client and stream, or by dataset and column


def trainer_names(cfg: CfgNode) -> list[str]:
    """Of trainers that train alike only one is kept, the named one if it is among them."""
    by_training: dict[str, str] = {}
    for name in names(cfg.TRAINER.ROWS) or [cfg.TRAINER.NAME]:
        trained = TRAINER_REGISTRY.get(name).trains_as or name
        if by_training.get(trained) != cfg.TRAINER.NAME:
            by_training[trained] = name
    return list(by_training.values())


def mode_of(cfg: CfgNode, name: str) -> str:
    return cfg.FED.MODE or _usual_mode(cfg, name)


def check_adapters(cfg: CfgNode) -> None:
    """Refuse a trainer that the adapters cannot follow, before any data or weights are read."""
    name, adapters = cfg.TRAINER.NAME, names(cfg.TTA.METHODS)
    kind = TRAINER_REGISTRY.get(name)
    if adapters and name in trainer_names(cfg) and not kind.offers_prompt(node(cfg, kind.config_node())):
        raise _no_prompt(name, ", ".join(adapters))


class Method:
    """Making one checks the trainer against the data and the adapters, and writes nothing to the run folder."""

    def __init__(
        self, cfg: CfgNode, name: str, clip: Backbone, features: ImageFeatures, federation: Federation
    ) -> None:
        kind = TRAINER_REGISTRY.get(name)
        self.node: str = kind.config_node()
        options = node(cfg, self.node)
        self._cfg, self._federation, self._features = cfg, federation, features
        with seeded_torch(cfg.SEED, "initialisation"):
            self.trainer = self._build(kind, clip, options).to(clip.device)
        self.trains = any(parameter.requires_grad for parameter in self.trainer.parameters())
        self.mode = mode_of(cfg, name) if self.trains else "centralised"
        self.name = _row_name(self._title(name), self.mode, _usual_mode(cfg, name)) if self.trains else name
        self.prox_mu = cfg.FED.PROX_MU if self.mode == "federated" else 0.0
        self.lr = cfg.OPTIM.LR if options.LR < 0 else options.LR
        self.usual_rounds = cfg.OPTIM.MAX_EPOCH if self.mode == "centralised" else cfg.FED.ROUNDS
        self.rounds = self.usual_rounds if options.MAX_ROUNDS < 0 else min(options.MAX_ROUNDS, self.usual_rounds)
        self.start: Start | None = None

        # Fine-tuning and adapters follow the named trainer only; those it is compared with stand as trained.
        self.is_named = is_named = name == cfg.TRAINER.NAME
        self.personalises = is_named and self.trains and cfg.FED.FINETUNE_EPOCHS > 0
        adapters = {adapter: ADAPTER_REGISTRY.get(adapter) for adapter in names(cfg.TTA.METHODS) if is_named}
        self._hooks = {adapter: Hook(made, node(cfg, made.config_node())) for adapter, made in adapters.items()}
        if federation.held_out and (bound := [adapter for adapter, hook in self._hooks.items() if hook.calibrates]):
            raise UserError(
                f"{bound[0]} is calibrated on a client's own classes, and PROTOCOL {cfg.PROTOCOL} tests on others; "
                "take it out of TTA.METHODS, or use PROTOCOL BRFL or official"
            )
        self.rows = [Row(self.name)]
        self.rows += [Row(f"{self.name}+FT", personalised=True)] if self.personalises else []
        self.rows += [Row(adapter, self.personalises, adapter) for adapter in adapters]
        self._assemble()
        self._try_out()

    @property
    def settings(self) -> Values:
        """What its results depend on besides the config, the data and the backbone."""
        return self.start.settings if self.start else {}

    @property
    def reads_training_images(self) -> bool:
        return self.trains and (self.rounds > 0 or self.personalises)

    @property
    def reads_training_features(self) -> bool:
        return self.reads_training_images and not self._common.augmentation

    def start_from(self, start: Start) -> None:
        if start.use == "resumed":
            self._check_resumable(start)
        start.load_into(self.trainer, self.name, self.node)
        prompt = self.trainer.prompt(self._federation.class_lists()[0])
        if prompt and prompt.per_class and start.classnames not in ((), self.trainer.classnames):
            raise UserError(
                f"{start.source} has a context for each of other classes; train it with no CSC for this use"
            )
        self.start, self.rounds = start, 0 if start.use == "final" else self.rounds
        self._assemble()

    def attach(self, run_folder: Path) -> None:
        """Make the clients, who keep their files in the run folder."""
        self._folder, in_memory = run_folder / self.name, self._clients_in_memory()
        self._clients = {
            name: self._client(name, data, self._folder / "clients" / name, number < in_memory)
            for number, (name, data) in enumerate(self._federation.clients.items())
        }

    def detach(self) -> None:
        """Free the clients' memory for the next method."""
        self._clients = {}
        self.trainer.zero_grad()

    def is_trained(self, run_folder: Path) -> bool:
        return not self.trains or rounds_done(run_folder / self.name / CHECKPOINT) == len(self._schedule().rates)

    def train(self, tracker: Tracker) -> list[Round]:
        def watch(record: Round) -> Round:
            record = self._watched(record)
            tracker.round(self.name, record)
            return record

        backend = self._backend()
        if self.mode == "centralised":
            classes, pooled = self._federation.pooled()
            backend = InProcess({"all": Client("all", pooled, classes, self._common, self._folder / "clients" / "all")})
        return run_rounds(self._server, backend, self._schedule(), self._folder / CHECKPOINT, watch)

    def personalise(self) -> None:
        fed = self._cfg.FED
        lr = self.lr if fed.FINETUNE_LR < 0 else fed.FINETUNE_LR
        self._ask("personalise", "Fine-tuning", epochs=fed.FINETUNE_EPOCHS, lr=lr)

    def score_clients(self, row: Row) -> Scores:
        return {client: reply.values for client, reply in self._ask("score", row.name, **asdict(row)).items()}

    def score_held_out(self, row: Row) -> Scores:
        file, federation = self._folder / f"scores-{row.name}.json", self._federation
        if not federation.held_out:
            return {}
        if not file.exists():
            scores: Scores = {}
            by_class = {}
            for test in progress(row.name, "test set", federation.held_out):
                clients = [self._clients[name] for name in federation.clients_of(test.dataset)]
                score = score_held_out(self._evaluator, row, self._server, clients, test)
                by_class[f"{test.dataset}/{test.column}"] = score.pop("classes")
                scores.setdefault(test.dataset, {})[test.column] = score
            write_json(file, {"datasets": scores, "classes": by_class})
        return read_json(file)["datasets"]

    def _build(self, kind: type[Trainer], clip: Backbone, options: CfgNode) -> Trainer:
        return kind(clip, options, self._federation.pooled()[0].names)

    def _title(self, name: str) -> str:
        return self.trainer.trains_as or name

    def _new_model(self) -> TrainerPool:
        return TrainerPool(self.trainer, self.mode, self._cfg.DATALOADER.CHUNK)

    def _client(self, name: str, data: ClientData, folder: Path, in_memory: bool) -> ScoringClient:
        return ScoringClient(name, data, self._evaluator, folder, in_memory)

    def _backend(self) -> Backend:
        return InProcess(self._clients)

    def _watched(self, record: Round) -> Round:
        return record | self._validation(record["round"])

    def _assemble(self) -> None:
        """Around the trainer as it stands, which is the model before the first round."""
        cfg, model = self._cfg, self._new_model()
        training = optimisation_of(cfg), cfg.SEED, _augmentation(cfg, self.trainer.clip), self.prox_mu
        self._model = model
        self._common = ClientSetup(model, self._features, *training, self.start.optimiser if self.start else {})
        self._evaluator = evaluator_of(cfg, self._common, self._hooks, self.lr)
        self._server = model.server(cfg.FED.WEIGHTS == "size", cfg.SEED)
        self.epsilon: float | None = None
        if cfg.FED.DP_CLIP and self.mode == "federated" and model.initial_shared:
            if type(self._server) is not FedAvg:
                raise UserError(f"{self.name} has a server of its own, which noise would not cover; drop FED.DP_CLIP")
            self._server = NoisyAvg(model.initial_shared, cfg.FED.DP_CLIP, cfg.FED.DP_NOISE)
            self.epsilon = epsilon(cfg.FED.DP_NOISE, self.rounds, cfg.FED.DP_DELTA)

    def _check_resumable(self, start: Start) -> None:
        cure = "to start a new training from its weights, name it as MODEL.INIT_WEIGHTS"
        if self.mode != "centralised":
            raise UserError(f"{start.source} is from a centralised training, and {self.name} is {self.mode}; {cure}")
        if start.epochs_done > self.rounds:
            raise UserError(f"{start.source} is at epoch {start.epochs_done}, past the last, {self.rounds}; {cure}")
        slot = "/momentum_buffer" if self._cfg.OPTIM.NAME == "sgd" else "/exp_avg_sq"
        if start.optimiser and not any(key.endswith(slot) for key in start.optimiser):
            raise UserError(f"{start.source} was not trained with OPTIM.NAME {self._cfg.OPTIM.NAME}; {cure}")

    def _validation(self, round_number: int) -> dict[str, float]:
        every = self._cfg.FED.VALIDATE_EVERY
        if not every or (round_number % every and round_number != len(self._schedule().rates)):
            return {}
        accuracies = [reply.values["accuracy"] for reply in self._ask("validate", "").values() if reply.values]
        return {"val_accuracy": fmean(accuracies)} if accuracies else {}

    def _ask(self, verb: str, label: str, **values: object) -> dict[str, Message]:
        backend = self._backend()
        messages = {client: Message(self._server.deploy(client), values) for client in backend.clients}
        return backend.call(verb, messages, label)

    def _schedule(self) -> Schedule:
        cfg, optim = self._cfg, self._cfg.OPTIM
        warmup = optim.WARMUP_EPOCH, optim.WARMUP_CONS_LR, optim.WARMUP_TYPE
        return Schedule(
            rates(self.lr, self.rounds, optim.LR_SCHEDULER, *warmup)[self.start.epochs_done if self.start else 0 :],
            cfg.SEED,
            1 if self.mode == "centralised" else cfg.FED.LOCAL_EPOCHS,
            cfg.FED.FRACTION if self.mode == "federated" else 1.0,
            cfg.FED.CHECKPOINT_SECONDS,
            self.trainer.first_round_needs_all,
        )

    def _clients_in_memory(self) -> float:
        """How many fit the allowance. The state of the others waits on disk while they are idle."""
        model = self._model
        size = sum(tensor.nbytes for tensor in model.initial_personal.values())
        size += self._common.optimisation.slots * sum(parameter.nbytes for parameter in model.parameters.values())
        return self._cfg.FED.CLIENT_MEMORY_GB * 1e9 // max(size, 1)

    def _try_out(self) -> None:
        """Score one image among every list of classes, so that a name that cannot be is met before any long work."""
        state = self._model.initial_shared | self._model.initial_personal
        batch = self._features.batch([self._federation.test_sets()[0][0].picture])
        for classes in progress(f"Checking {self.name}", "class list", self._federation.class_lists(), delay=2):
            self._model.logits(state, classes, batch)
            self.trainer.clip.budget.retrying(partial(self._check_adapters, state, classes))

    def _check_adapters(self, state: Tensors, classes: Classes) -> None:
        if self._hooks:
            if self._model.prompt(state, classes) is None:
                raise _no_prompt(self.name, ", ".join(self._hooks))
            clip = self.trainer.clip
            clip.text.encode(clip_prompt(clip, classes.template, classes.names))


def _no_prompt(trainer: str, adapters: str) -> UserError:
    return UserError(
        f"{trainer} has no single prompt for {adapters} to start from; "
        "set TTA.METHODS to '', or use a trainer that has one"
    )


def _usual_mode(cfg: CfgNode, name: str) -> str:
    mode = TRAINER_REGISTRY.get(name).mode
    return "local" if mode == "centralised" and cfg.PROTOCOL in CLIENTS_WITH_OWN_CLASSES else mode


def _row_name(name: str, mode: str, usual_mode: str) -> str:
    if mode == usual_mode:
        return name
    return f"Fed{name}" if mode == "federated" else f"{name} ({mode})"


def evaluator_of(cfg: CfgNode, common: ClientSetup, hooks: dict[str, Hook], lr: float) -> Evaluator:
    return Evaluator(common, hooks, cfg.TTA.VIEWS, lr, cfg.DATALOADER.CHUNK, cfg.TTA.STREAM_LENGTH)


def optimisation_of(cfg: CfgNode) -> Optimisation:
    optim, loader = cfg.OPTIM, cfg.DATALOADER.TRAIN_X
    return Optimisation(optim.NAME, optim.MOMENTUM, optim.WEIGHT_DECAY, loader.BATCH_SIZE, loader.DROP_LAST)


def _augmentation(cfg: CfgNode, clip: Backbone) -> Augmentation | None:
    crop, flip = (name in cfg.INPUT.TRANSFORMS for name in ("random_resized_crop", "random_flip"))
    resampling = Resampling.BILINEAR if clip.preprocessing["interpolation"] == "bilinear" else Resampling.BICUBIC
    return Augmentation(cfg.INPUT.RRCROP_SCALE if crop else None, flip, resampling) if crop or flip else None
