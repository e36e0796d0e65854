"""What a run takes from earlier work: --model-dir, --eval-only, --load-epoch, RESUME and MODEL.INIT_WEIGHTS."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.federation.loop import rounds_done
from fed.runs import coop_checkpoints
from fed.runs import folder as run_folder
from fed.runs.initial_weights import Start, Use
from fed.runs.method import CHECKPOINT, Method
from fed.settings.keys import default_values
from fed.settings.stages import differences
from fed.settings.values import Values
from fed.utils.errors import UserError
from fed.utils.files import read_json
from fed.utils.tensor_files import read_tensors


@dataclass
class Earlier:
    """`take` gives the methods any weights that they start from, and leaves in `adopted` those to copy whole."""

    cfg: CfgNode
    clip: Backbone
    methods: Sequence[Method]
    own_settings: Values
    source: Path = Path()
    adopted: list[Method] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def settings(self) -> Values:
        return self.own_settings | {key: value for one in self.methods for key, value in one.settings.items()}

    def take(self, model_dir: str, eval_only: bool, epoch: int | None) -> None:
        cfg = self.cfg
        if epoch is not None and not model_dir:
            raise UserError("--load-epoch picks a checkpoint in --model-dir; pass that too")
        if model_dir and cfg.RESUME:
            raise UserError("--resume and --model-dir both name an earlier run; drop one")
        if cfg.MODEL.INIT_WEIGHTS:
            self._load(self._named(), _place(cfg.MODEL.INIT_WEIGHTS, "MODEL.INIT_WEIGHTS"), "initial")
        if cfg.RESUME:
            self._resume(Path(cfg.RESUME).expanduser())
        elif model_dir:
            self._reuse(_place(model_dir, "--model-dir"), eval_only, epoch)

    def _reuse(self, source: Path, eval_only: bool, epoch: int | None) -> None:
        if not _is_run(source):
            if not eval_only and coop_checkpoints.find(source):
                raise UserError(
                    f"--model-dir {source} is CoOp's; add --eval-only to score it, or train from it with "
                    "MODEL.INIT_WEIGHTS"
                )
            self._load(self._named(), source, "final", epoch)
            return
        obstacles = self._obstacles(source, finished=True)
        for method in obstacles if epoch is not None else ():
            if (last := rounds_done(source / method.name / CHECKPOINT)) not in (0, epoch):
                raise UserError(f"{source} keeps only {method.name}'s last round; pass --load-epoch {last}, or drop it")
        if eval_only and all(obstacles.values()):  # as CoOp scores one training on other classes and datasets
            for method in obstacles:
                self._load(method, source, "final")
        else:
            self._adopt("--model-dir", source, obstacles)

    def _resume(self, source: Path) -> None:
        if _is_run(source):
            self._adopt("--resume", source, self._obstacles(source, finished=False))
        elif coop_checkpoints.find(source):
            self._load(self._named(), source, "resumed")
        else:  # as in Dassl, so that a job's first attempt may have the same command as its second
            self.notices.append(f"--resume found no checkpoint in {source}.")

    def _obstacles(self, source: Path, finished: bool) -> dict[Method, str]:
        settings = self.settings
        return {one: run_folder.obstacle(source, settings, one, finished) for one in self.methods if one.trains}

    def _adopt(self, flag: str, source: Path, obstacles: dict[Method, str]) -> None:
        """Those that the earlier run trained as this one would. The others train here."""
        if obstacles and all(obstacles.values()):
            raise UserError(f"{flag} {source} {[*obstacles.values()][-1]}; name a run that fits, or drop it")
        self.notices += [f"{one.name} trains anew, since {source} {why}." for one, why in obstacles.items() if why]
        self.source, self.adopted = source, [method for method, why in obstacles.items() if not why]

    def _named(self) -> Method:
        if not (named := [method for method in self.methods if method.is_named and method.trains]):
            raise UserError(
                f"loaded weights go to {self.cfg.TRAINER.NAME}, which learns nothing or is not among TRAINER.ROWS; "
                "name the trainer that they belong to"
            )
        return named[0]

    def _load(self, method: Method, source: Path, use: Use, epoch: int | None = None) -> None:
        if _is_run(source):
            method.start_from(self._of_run(method, source, use))
            return
        if not (file := coop_checkpoints.find(source, epoch, prefer_best=use != "resumed")):
            raise UserError(
                f"{source} is no run folder; give the folder that holds {run_folder.RECORD} or CoOp's "
                f"{coop_checkpoints.FOLDER}"
            )
        found = coop_checkpoints.read(file, self.clip)
        epochs_done, optimiser = (found.epoch, found.optimiser) if use == "resumed" else (0, {})
        method.start_from(Start(file, found.tensors, use, epochs_done, optimiser, found.protocol))

    def _of_run(self, method: Method, source: Path, use: Use) -> Start:
        record = read_json(source / run_folder.RECORD)
        if record["methods"].get(method.name) != method.node or not (source / run_folder.RESULTS).is_file():
            raise UserError(f"{source} holds no finished {method.name}; name a run that does")
        there, here = (_of_model(settings, method.node) for settings in (record["settings"], self.settings))
        if changes := differences(there, here, default_values()):
            raise UserError(f"{source} holds another model ({changes}); use its backbone and its keys")
        shared = read_tensors(source / method.name / CHECKPOINT)[0]
        tensors = {name: shared[name] for name in method.trainer.state_dict() if name in shared}
        if use == "final" and _has_personal_state(source / method.name):
            raise UserError(
                f"the clients of {source} keep part of {method.name} to themselves, so it can be scored only with the "
                "data and settings that it was trained with"
            )
        lists = dict.fromkeys((client["dataset"], client["class_list"]) for client in record["clients"].values())
        classnames = tuple(name for _, number in lists for name in record["class_lists"][number]["names"])
        return Start(source, tensors, use, protocol=record["settings"].get("PROTOCOL", ""), classnames=classnames)


def _place(given: str, named_by: str) -> Path:
    if not (path := Path(given).expanduser()).exists():
        raise UserError(f"{named_by} {path} does not exist; give a run folder, or a checkpoint of CoOp's")
    return path


def _is_run(place: Path) -> bool:
    return (place / run_folder.RECORD).is_file()


def _has_personal_state(method: Path) -> bool:
    files = method.glob("clients/*/round-*.safetensors")
    return any(key.startswith("personal/") for file in files for key in read_tensors(file)[0])


def _of_model(settings: Values, node: str) -> Values:
    """What says how weights are to be read, whatever they were trained on."""
    of_training = (f"{node}.LR", f"{node}.MAX_ROUNDS")
    return {
        key: value
        for key, value in settings.items()
        if key in ("backbone", "FED.TRAINER")
        or (key.startswith((f"{node}.", "Dassl's TRAINER.")) and key not in of_training)
    }
