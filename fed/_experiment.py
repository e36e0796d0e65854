"""A run from its config to its results: every check first, then the long work."""

import logging
import platform
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed import _run_folder
from fed._datasets import Loader, count_datasets, load_dataset, load_datasets
from fed._errors import UserError
from fed._log import Log
from fed._method import Method, Scores, mode_of, trainer_names
from fed._notes import notes, unofficial
from fed._storage import cache_root, read_json, write_json
from fed._unread import unread
from fed._yaml import changed, flatten
from fed.clip._backbone import load_backbone
from fed.clip._features import ImageFeatures
from fed.data._dataset import DatasetBase
from fed.evaluation._protocols import check_protocol, make_federation, summarise
from fed.evaluation._table import closing_lines, table

log = logging.getLogger(__name__)

Results = dict[str, Any]

_WHOLE = {"DATASET.NUM_SHOTS": -1, "DATASET.SUBSAMPLE_CLASSES": "all"}


class Experiment:
    """`chosen` are the keys that the user set.

    `host_log` is the file to which another program, such as CoOp's train.py, copies standard output.
    """

    def __init__(
        self, cfg: CfgNode, chosen: Iterable[str] = (), loader: Loader = load_dataset, host_log: Path | None = None
    ) -> None:
        self._host_log = host_log
        self._log = Log(logging.DEBUG if host_log else logging.INFO)
        self._seconds: dict[str, float] = {}
        with self._log.listening(), self._timed("set-up"):
            check_protocol(cfg, count_datasets(cfg.DATASET.NAME))
            self.cfg = cfg = _with_seed(cfg)
            datasets = load_datasets(cfg, cfg.DATASET.NAME, loader)
            targets = load_datasets(changed(cfg, _WHOLE), cfg.DATASET.TARGETS, loader)
            first = next(iter(datasets.values()))
            backbone = cfg.MODEL.BACKBONE.NAME or getattr(first, "default_backbone", DatasetBase.default_backbone)
            self._clip = clip = load_backbone(backbone, cfg.USE_CUDA)
            centralised = all(mode_of(cfg, name) == "centralised" for name in trainer_names(cfg))
            self._federation = federation = make_federation(cfg, datasets, targets, centralised)
            self._features = ImageFeatures(clip, cache_root(), cfg.DATALOADER.NUM_WORKERS, cfg.SEED)
            self._methods = [Method(cfg, name, clip, self._features, federation) for name in trainer_names(cfg)]
            _check_methods(cfg, self._methods, datasets)
        self._datasets, self._notices = datasets | targets, unread(cfg, chosen, self._methods)
        self._titles = {"dataset": "+".join(datasets), "backbone": _short(backbone)}
        self._settings = _run_folder.settings_of(cfg, federation, clip._identity)
        self.folder = _run_folder.locate(cfg.OUTPUT_DIR, self._titles["dataset"], cfg.TRAINER.NAME, self._settings)

    def run(self, model_dir: str = "", eval_only: bool = False) -> Results:
        """Do whatever the run folder lacks, taking what fits from `model_dir`, and print the table."""
        source = Path(model_dir).expanduser()
        adopted = self._methods_in(source) if model_dir else []
        for method in self._methods:
            if eval_only and method not in adopted and not method.is_trained(self.folder):
                raise UserError(f"--eval-only found no trained {method.name}; pass its run folder as --model-dir")
        class_lists = self._federation.class_lists()
        about = {
            **self._titles,
            "methods": {method.name: method.node for method in self._methods},
            "class_lists": list(map(vars, class_lists)),
            "clients": {
                name: {"dataset": client.dataset, "class_list": class_lists.index(client.classes)}
                for name, client in self._federation.clients.items()
            },
        }
        log_file = self.folder / _run_folder.LOG
        is_logged = self._host_log is not None and self._host_log.resolve() == log_file.resolve()
        with (
            _run_folder.claim(self.folder, self.cfg, self._settings, about, hosted=self._host_log is not None),
            self._log.listening(),
            nullcontext() if is_logged else self._log.writing(log_file),
        ):
            self._announce()
            if not (self.folder / _run_folder.RESULTS).exists():
                for method in adopted:
                    _run_folder.adopt(source, self.folder, method, self._settings)
                write_json(self.folder / _run_folder.RESULTS, self._compute())
            results = read_json(self.folder / _run_folder.RESULTS)
            log.info(f"{table(results)}\nRun folder: {self.folder}")
            log.debug(closing_lines(results))
        return results

    def _methods_in(self, source: Path) -> list[Method]:
        """Those that an earlier run trained as this one would. The others train here."""
        obstacles = {one: _run_folder.obstacle(source, self._settings, one) for one in self._methods if one.trains}
        if obstacles and all(obstacles.values()):
            raise UserError(f"--model-dir {source} {[*obstacles.values()][-1]}; name a run that fits, or drop it")
        self._notices += [f"{one.name} trains anew, since {source} {why}." for one, why in obstacles.items() if why]
        return [method for method, why in obstacles.items() if not why]

    def _announce(self) -> None:
        classes, examples = self._federation.pooled()
        clients = len(self._federation.clients)
        log.info(
            f"{self._titles['dataset']}: {len(examples)} training images of {len(classes.names)} classes"
            f"{f', {clients} clients' if clients > 1 else ''}. "
            f"Backbone {self._titles['backbone']} on {self._clip.device}. Writing to {self.folder}"
        )
        for notice in self._notices:
            log.warning(notice)
        log.debug("Settings in force:\n" + "\n".join(f"  {key} {value!r}" for key, value in flatten(self.cfg).items()))

    def _compute(self) -> Results:
        with self._timed("encode", "Encoding the images that the cache lacks"):
            self._encode()
        rounds, clients, held_out = {}, {}, {}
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
                    clients[row.name], held_out[row.name] = method.score_clients(row), method.score_held_out(row)
            method.detach()
        return self._results(rounds, clients, held_out)

    def _encode(self) -> None:
        federation, methods = self._federation, self._methods
        training = [client.train for client in federation.clients.values()]
        for sets, readers in (
            (federation.test_sets(), methods),
            (training, [method for method in methods if method.reads_training_features]),
        ):
            parts = {part for method in readers for part in method.trainer.needs}
            self._features.prepare([example.picture for examples in sets for example in examples], parts)

    def _results(self, rounds: dict[str, list], clients: dict[str, Scores], held_out: dict[str, Scores]) -> Results:
        cfg, federation = self.cfg, self._federation
        methods: dict[str, Any] = {}
        by_dataset: dict[str, Any] = {}
        for row in clients:
            scored = [(federation.clients[name].dataset, scores) for name, scores in clients[row].items()]
            accuracies = [
                (dataset, column, score["accuracy"])
                for dataset, scores in (*scored, *held_out[row].items())
                for column, score in scores.items()
            ]
            methods[row], of_datasets = summarise(cfg.PROTOCOL, accuracies)
            for dataset, columns in of_datasets.items():
                by_dataset.setdefault(dataset, {})[row] = columns
        return {
            "seed": cfg.SEED,
            "methods": methods,
            "datasets": by_dataset,
            "headline": cfg.TRAINER.NAME if cfg.TRAINER.NAME in methods else list(methods)[-1],
            **self._titles,
            "protocol": cfg.PROTOCOL,
            "split": cfg.TEST.SPLIT,
            "official_split": cfg.PROTOCOL != "BRFL" and not unofficial(self._datasets),
            "num_clients": len(federation.clients),
            "notes": notes(cfg, self._methods, self._datasets),
            "bytes_uploaded": {
                method.name: sum(one["bytes"] for one in rounds[method.name]) if method.mode == "federated" else 0
                for method in self._methods
                if method.trains
            },
            "images_encoded": self._features.computed,
            "timings": self._seconds,
            "device": str(self._clip.device),
            "versions": _versions(),
            "training_images": {name: len(client.train) for name, client in federation.clients.items()},
            "clients": clients,
            "held_out": held_out,
            "rounds": rounds,
        }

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
    return changed(cfg, {"SEED": stored["SEED"] if stored else secrets.randbelow(2**31)})


def _check_methods(cfg: CfgNode, methods: list[Method], datasets: dict[str, Any]) -> None:
    row, count = Counter(row.name for method in methods for row in method.rows).most_common(1)[0]
    if count > 1:
        raise UserError(f"two rows of the table would be called {row}; take one out of TRAINER.ROWS, or drop FED.MODE")
    for title, dataset in datasets.items():
        if getattr(dataset, "_test_only", False) and (cfg.PROTOCOL == "BRFL" or any(one.trains for one in methods)):
            raise UserError(
                f"{title} has only test images; train on another dataset under PROTOCOL cross_dataset, "
                "and name this one in DATASET.TARGETS"
            )


def _short(backbone: str) -> str:
    return Path(backbone).resolve().name if Path(backbone).exists() else backbone


def _versions() -> dict[str, str]:
    wanted = {"fedprompt", "torch", "torchvision", "open-clip-torch", "numpy", "pillow"}
    installed = {name: found.version for name in sorted(wanted) for found in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}
