"""A run from its config to its results: every check first, then the long work."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.clip.backbone import Backbone, load_backbone
from fed.clip.features import ImageFeatures
from fed.clip.precision import slow_precision
from fed.clip.weights import from_anywhere, openai_model
from fed.data.dataset import DatasetBase
from fed.data.loading import Loader, load_dataset, load_datasets
from fed.evaluation.federation import Federation
from fed.evaluation.protocols import check_protocol, make_federation, with_sites_as_clients
from fed.evaluation.table import closing_lines, table
from fed.runs import folder as run_folder
from fed.runs.method import Method, check_adapters, mode_of, trainer_names
from fed.runs.results import Measured, Results, facts_of, scores_of
from fed.runs.reuse import Earlier
from fed.runs.tensorboard import Tracker, tracking
from fed.runs.unused_keys import unread
from fed.settings.config import dassl_values
from fed.settings.dassl_keys import dassl_notices as notices
from fed.settings.dataset_names import count_datasets
from fed.settings.values import changed, flatten
from fed.utils.errors import UserError
from fed.utils.files import cache_root, read_json, write_json
from fed.utils.log import Log

log = logging.getLogger(__name__)

_WHOLE = {"DATASET.NUM_SHOTS": -1, "DATASET.SUBSAMPLE_CLASSES": "all"}


MakeMethod = Callable[[CfgNode, str, Backbone, ImageFeatures, Federation], Method]


class Experiment:
    """`chosen` are the values that the user set.

    `host_log` is the file to which another program, such as CoOp's train.py, copies standard output.
    """

    def __init__(
        self,
        cfg: CfgNode,
        chosen: Mapping[str, Any],
        loader: Loader = load_dataset,
        host_log: Path | None = None,
        make_method: MakeMethod = Method,
        listener: Log | None = None,
    ) -> None:
        self._host_log = host_log
        self._log = listener or Log(logging.DEBUG if host_log else logging.INFO)
        self._seconds: dict[str, float] = {}
        with self._log.listening(), self._timed("set-up"):
            check_protocol(cfg, count_datasets(cfg.DATASET.NAME))
            check_adapters(cfg)
            cfg = with_seed(cfg)
            datasets = load_datasets(cfg, cfg.DATASET.NAME, loader)
            targets = load_datasets(changed(cfg, _WHOLE), cfg.DATASET.TARGETS, loader)
            first = next(iter(datasets.values()))
            self.cfg = cfg = with_sites_as_clients(cfg, first)
            backbone = cfg.MODEL.BACKBONE.NAME or getattr(first, "default_backbone", DatasetBase.default_backbone)
            self._clip = clip = self._load_backbone(backbone)
            self._notices = notices(dassl_values(chosen), clip.image.size, clip.preprocessing)
            self._federation = federation = self._deal(datasets, targets)
            self._features = ImageFeatures(clip, cache_root(), cfg.DATALOADER.NUM_WORKERS, cfg.SEED)
            self._methods = [make_method(cfg, name, clip, self._features, federation) for name in trainer_names(cfg)]
            check_rows(self._methods)
        self._trained_on, self._datasets = datasets, datasets | targets
        self._notices += unread(cfg, chosen, self._methods) + slow_precision(cfg.MODEL.PRECISION, clip.device)
        self._titles = {"dataset": "+".join(datasets), "backbone": short(backbone)}
        self._openai_model = openai_model(backbone)
        self._backbone = from_anywhere(backbone)

    def check(self, model_dir: str = "", eval_only: bool = False, epoch: int | None = None) -> Earlier:
        """The rest of what can be refused, which depends on the earlier work that the run builds on."""
        cfg = self.cfg
        settings = run_folder.settings_of(cfg, self._federation, self._clip.identity)
        earlier = Earlier(cfg, self._clip, self._methods, settings)
        earlier.take(model_dir, eval_only, epoch)
        _check_test_only(cfg, self._methods, self._trained_on)
        self._notices += earlier.notices
        self._settings = earlier.settings
        self.folder = run_folder.locate(cfg.OUTPUT_DIR, self._titles["dataset"], cfg.TRAINER.NAME, self._settings)
        for method in self._methods:
            if eval_only and method not in earlier.adopted and not method.is_trained(self.folder):
                raise UserError(f"--eval-only found no trained {method.name}; pass its run folder as --model-dir")
        return earlier

    def run(self, model_dir: str = "", eval_only: bool = False, epoch: int | None = None) -> Results:
        """Do whatever the run folder lacks, taking what fits from `model_dir`, and print the table."""
        earlier = self.check(model_dir, eval_only, epoch)
        log_file = self.folder / run_folder.LOG
        is_logged = self._host_log is not None and self._host_log.resolve() == log_file.resolve()
        with (
            run_folder.claim(self.folder, self.cfg, self._settings, self._about(), hosted=self._host_log is not None),
            self._log.listening(),
            nullcontext() if is_logged else self._log.writing(log_file),
        ):
            self._announce()
            if not (self.folder / run_folder.RESULTS).exists():
                for method in earlier.adopted:
                    run_folder.adopt(earlier.source, self.folder, method, self._settings)
            return self._results()

    def _load_backbone(self, name: str) -> Backbone:
        return backbone_of(self.cfg, name)

    def _deal(self, datasets: Mapping[str, Any], targets: Mapping[str, Any]) -> Federation:
        centralised = all(mode_of(self.cfg, name) == "centralised" for name in trainer_names(self.cfg))
        return make_federation(self.cfg, datasets, targets, centralised)

    def _about(self) -> dict[str, Any]:
        return {
            **self._titles,
            "backbone_source": self._backbone,
            "methods": {method.name: method.node for method in self._methods},
            **run_folder.about_clients(self._federation),
        }

    def _results(self) -> Results:
        if not (self.folder / run_folder.RESULTS).exists():
            with tracking(self.folder / run_folder.EVENTS) as tracker:
                write_json(self.folder / run_folder.RESULTS, self._compute(tracker))
        return shown(self.folder)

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

    def _compute(self, tracker: Tracker) -> Results:
        with self._timed("encode", "Encoding the images that the cache lacks"):
            self._encode()
        measured = Measured()
        for method in self._methods:
            method.attach(self.folder)
            if method.trains:
                with self._timed(f"train {method.name}", f"Training {method.name}"):
                    measured.rounds[method.name] = method.train(tracker)
            if method.personalises:
                with self._timed(f"personalise {method.name}", "Fine-tuning on each client"):
                    method.personalise()
            for row in method.rows:
                with self._timed(f"score {row.name}", f"Scoring {row.name}"):
                    measured.clients[row.name] = method.score_clients(row)
                    measured.held_out[row.name] = method.score_held_out(row)
            method.detach()
        scores = scores_of(self.cfg, self._federation, self._methods, measured)
        tracker.scores(scores["methods"], self.cfg.TEST.SPLIT)
        return {
            **scores,
            **self._titles,
            "openai_model": self._openai_model,
            "images_encoded": self._features.computed,
            "timings": self._seconds,
            "device": str(self._clip.device),
            **facts_of(self.cfg, self._federation, self._methods, self._datasets, measured),
            **vars(measured),
        }

    def _encode(self) -> None:
        clients, methods = self._federation.clients.values(), self._methods
        watching = [method for method in methods if method.trains and self.cfg.FED.VALIDATE_EVERY]
        wanted = [
            (
                [example.picture for examples in sets for example in examples],
                {part for method in readers for part in method.trainer.needs},
            )
            for sets, readers in (
                (self._federation.test_sets(), methods),
                ([client.train for client in clients], [one for one in methods if one.reads_training_features]),
                ([client.val for client in clients], watching),
            )
        ]
        with_patches = [picture for pictures, parts in wanted if "patches" in parts for picture in pictures]
        self._features.budget_patches(with_patches, self.cfg.DATALOADER.PATCH_CACHE_GB)
        for pictures, parts in wanted:
            self._features.prepare(pictures, parts)

    @contextmanager
    def _timed(self, stage: str, message: str = "") -> Iterator[None]:
        if message:
            log.info(message)
        started = time.perf_counter()
        yield
        self._seconds[stage] = round(time.perf_counter() - started, 2)


def backbone_of(cfg: CfgNode, name: str) -> Backbone:
    return load_backbone(name, cfg.USE_CUDA, cfg.MODEL.PRECISION, cfg.DATALOADER.MEMORY_GB)


def shown(folder: Path) -> Results:
    results = read_json(folder / run_folder.RESULTS)
    log.info(f"{table(results)}\nRun folder: {folder}")
    log.debug(closing_lines(results))
    return results


def with_seed(cfg: CfgNode) -> CfgNode:
    """As in Dassl, a negative seed asks for a random run. The folder keeps the one drawn, so it can resume."""
    if cfg.SEED >= 0:
        return cfg
    stored = run_folder.stored_settings(Path(cfg.OUTPUT_DIR).expanduser())
    return changed(cfg, {"SEED": stored["SEED"] if stored else secrets.randbelow(2**31)})


def check_rows(methods: Sequence[Method]) -> None:
    row, count = Counter(row.name for method in methods for row in method.rows).most_common(1)[0]
    if count > 1:
        raise UserError(f"two rows of the table would be called {row}; take one out of TRAINER.ROWS, or drop FED.MODE")


def _check_test_only(cfg: CfgNode, methods: list[Method], datasets: dict[str, Any]) -> None:
    trains = cfg.PROTOCOL == "BRFL" or any(method.reads_training_images for method in methods)
    for title, dataset in datasets.items():
        if trains and getattr(dataset, "is_test_only", False):
            raise UserError(
                f"{title} has only test images; train on another dataset under PROTOCOL cross_dataset, "
                "and name this one in DATASET.TARGETS"
            )


def short(backbone: str) -> str:
    return Path(backbone).resolve().name if Path(backbone).exists() else backbone
