"""A run from its config to its results: every check first, then the long work."""

import logging
import platform
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed import _run_folder
from fed._config import flatten, names, nest
from fed._errors import UserError
from fed._keys import all_options
from fed._log import Log
from fed._method import Method, mode_of, trainer_names
from fed._registry import DATASET_REGISTRY, TRAINER_REGISTRY
from fed._storage import cache_root, read_json, write_json
from fed.clip._backbone import load_backbone
from fed.clip._features import ImageFeatures
from fed.data._dataset import DatasetBase
from fed.data._subsets import keep_classes, keep_shots
from fed.evaluation._protocols import check_protocol, make_federation
from fed.evaluation._scoring import mean_over_clients
from fed.evaluation._table import closing_lines, table

log = logging.getLogger(__name__)

Results = dict[str, Any]


def load_dataset(cfg: CfgNode) -> DatasetBase:
    dataset = DATASET_REGISTRY.get(cfg.DATASET.NAME)(cfg)
    keep_shots(dataset, cfg.DATASET.NUM_SHOTS, cfg.SEED)
    keep_classes(dataset, cfg.DATASET.SUBSAMPLE_CLASSES)
    return dataset


class Experiment:
    """`host_log` is the file to which another program, such as CoOp's train.py, copies standard output."""

    def __init__(
        self,
        cfg: CfgNode,
        dataset_loader: Callable[[CfgNode], Any] = load_dataset,
        host_log: Path | None = None,
    ) -> None:
        self._host_log = host_log
        self._log = Log(logging.DEBUG if host_log else logging.INFO)
        self._seconds: dict[str, float] = {}
        with self._log.listening(), self._timed("set-up"):
            check_protocol(cfg)
            self.cfg = cfg = _with_seed(cfg)
            self._dataset = dataset = dataset_loader(cfg)
            centralised = all(mode_of(cfg, name) == "centralised" for name in trainer_names(cfg))
            self._federation = federation = make_federation(cfg, dataset, centralised)
            backbone = cfg.MODEL.BACKBONE.NAME or getattr(dataset, "default_backbone", DatasetBase.default_backbone)
            self._clip = clip = load_backbone(backbone, cfg.USE_CUDA)
            self._features = ImageFeatures(clip, cache_root(), cfg.DATALOADER.NUM_WORKERS)
            self._methods = [Method(cfg, name, clip, self._features, federation) for name in trainer_names(cfg)]
        self._titles = {
            "dataset": getattr(dataset, "title", "") or cfg.DATASET.NAME,
            "backbone": _short(backbone),
        }
        self._settings = _run_folder.settings_of(cfg, federation.identity, clip._identity)
        self.folder = _run_folder.locate(cfg.OUTPUT_DIR, self._titles["dataset"], cfg.TRAINER.NAME, self._settings)

    def run(self, model_dir: str = "", eval_only: bool = False) -> Results:
        """Do whatever the run folder lacks, taking what fits from `model_dir`, and print the table."""
        source = Path(model_dir).expanduser()
        adopted = self._methods_in(source) if model_dir else []
        for method in self._methods:
            if eval_only and method not in adopted and not method.is_trained(self.folder):
                raise UserError(f"--eval-only found no trained {method.name}; pass its run folder as --model-dir")
        classes = self._federation.classes
        about = {**self._titles, "classes": classes.names, "template": classes.template}
        log_file = self.folder / _run_folder.LOG
        is_logged = self._host_log is not None and self._host_log.resolve() == log_file.resolve()
        with (
            _run_folder.claim(self.folder, self.cfg, self._settings, about, hosted=is_logged),
            self._log.listening(),
            nullcontext() if is_logged else self._log.writing(log_file),
        ):
            self._announce()
            if not (self.folder / _run_folder.RESULTS).exists():
                for method in adopted:
                    _run_folder.adopt(source, self.folder, method.name, self._settings)
                write_json(self.folder / _run_folder.RESULTS, self._compute())
            results = read_json(self.folder / _run_folder.RESULTS)
            log.info(f"{table(results)}\nRun folder: {self.folder}")
            log.debug(closing_lines(results))
        return results

    def _methods_in(self, source: Path) -> list[Method]:
        nodes = {TRAINER_REGISTRY.get(name)._node() for name in trainer_names(self.cfg)}
        _run_folder.check_source(source, self._settings, nodes)
        trained = [method for method in self._methods if method.trains and method.is_trained(source)]
        if self._methods[-1].trains and self._methods[-1] not in trained:
            raise UserError(f"--model-dir {source} holds no finished {self._methods[-1].name}; finish that run first")
        return trained

    def _announce(self) -> None:
        federation = self._federation
        log.info(
            f"{self._titles['dataset']}: {len(federation.classes.names)} classes, "
            f"{sum(map(len, federation.train.values()))} training images, {len(federation.train)} clients. "
            f"Backbone {self._titles['backbone']} on {self._clip.device}. Writing to {self.folder}"
        )
        log.debug("Settings in force:\n" + "\n".join(f"  {key} {value!r}" for key, value in flatten(self.cfg).items()))

    def _compute(self) -> Results:
        cfg, federation = self.cfg, self._federation
        with self._timed("encode", "Encoding the images that the cache lacks"):
            needed = [stream for streams in federation.streams.values() for stream in streams.values()]
            if any(method.reads_training_features for method in self._methods):
                needed += federation.train.values()
            self._features.prepare([example.picture for examples in needed for example in examples])
        rounds, clients = {}, {}
        for method in self._methods:
            method.attach(self.folder)
            if method.trains:
                with self._timed(f"train {method.name}", f"Training {method.name}"):
                    rounds[method.name] = method.train()
            if method.personalises:
                with self._timed(f"personalise {method.name}", "Fine-tuning on each client"):
                    method.personalise()
            for row in method.rows:
                with self._timed(f"score {row.name}", f"Scoring {row.name}"):
                    clients[row.name] = method.score(row)
        return {
            "seed": cfg.SEED,
            "methods": {row: mean_over_clients(scores) for row, scores in clients.items()},
            "headline": cfg.TRAINER.NAME if cfg.TRAINER.NAME in clients else list(clients)[-1],
            **self._titles,
            "protocol": cfg.PROTOCOL,
            "split": cfg.TEST.SPLIT,
            "num_clients": len(federation.train),
            "notes": self._notes(),
            "bytes_uploaded": {name: sum(one["bytes"] for one in history) for name, history in rounds.items()},
            "images_encoded": self._features.computed,
            "timings": self._seconds,
            "device": str(self._clip.device),
            "versions": _versions(),
            "training_images": {client: len(train) for client, train in federation.train.items()},
            "clients": clients,
            "rounds": rounds,
        }

    def _notes(self) -> list[str]:
        cfg, usual_views = self.cfg, all_options()["TTA.VIEWS"].default
        notes = []
        if names(cfg.TTA.METHODS) and usual_views != cfg.TTA.VIEWS:
            notes.append(f"Adapters had {cfg.TTA.VIEWS} views of an image, where the papers use {usual_views}.")
        if cfg.PROTOCOL == "official" and not getattr(self._dataset, "official_split", True):
            notes.append("Not on an official split: the dataset came with none, so a fixed random one was made.")
        return [*notes, *filter(None, [getattr(self._dataset, "note", "")])]

    @contextmanager
    def _timed(self, stage: str, message: str = "") -> Iterator[None]:
        if message:
            log.info(message)
        started = time.perf_counter()
        yield
        self._seconds[stage] = round(time.perf_counter() - started, 2)


def _with_seed(cfg: CfgNode) -> CfgNode:
    """As in Dassl, a negative seed asks for a random run. The folder keeps the one drawn, so it can resume."""
    if cfg.SEED >= 0:
        return cfg
    stored = _run_folder.stored_settings(Path(cfg.OUTPUT_DIR).expanduser())
    seeded = nest(flatten(cfg) | {"SEED": stored["SEED"] if stored else secrets.randbelow(2**31)})
    seeded.freeze()
    return seeded


def _short(backbone: str) -> str:
    return Path(backbone).resolve().name if Path(backbone).exists() else backbone


def _versions() -> dict[str, str]:
    wanted = {"fedprompt", "torch", "torchvision", "open-clip-torch", "numpy", "pillow"}
    installed = {name: found.version for name in sorted(wanted) for found in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}
