"""The back end whose clients are all in this process, on one backbone."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.clip.features import ImageFeatures
from fed.clip.precision import slow_precision
from fed.data.dataset import DatasetBase
from fed.data.images import Picture
from fed.data.loading import Loader, load_dataset, load_datasets
from fed.data.streams import Example
from fed.evaluation.federation import Federation
from fed.evaluation.protocols import make_federation, with_sites_as_clients
from fed.federation.loop import Round
from fed.federation.messages import Transport
from fed.runs.backend import Watch
from fed.runs.identity import backbone_title, clients_record, hashes_of, with_seed
from fed.runs.lineup import check_config, mode_of, trainer_names
from fed.runs.local_clients import LocalClients
from fed.runs.method import Method
from fed.runs.notes import unofficial
from fed.runs.parts import augmentation_of, backbone_of, features_of
from fed.runs.results import Measured, Results
from fed.runs.resuming import backend_for
from fed.runs.reuse import Source
from fed.runs.run import Runner
from fed.settings.config import resolve
from fed.settings.values import changed
from fed.utils.log import Log
from fed.utils.stopwatch import Stopwatch

log = logging.getLogger(__name__)

ClientsMaker = Callable[[CfgNode, str, Backbone, ImageFeatures, Federation], LocalClients]  # given a trainer's name

_WHOLE_DATASET = {"DATASET.NUM_SHOTS": -1, "DATASET.SUBSAMPLE_CLASSES": "all"}


class Simulation:
    """A `Backend`. Making one builds every trainer and checks it against the data."""

    def __init__(
        self,
        cfg: CfgNode,
        backbone: str,
        clip: Backbone,
        datasets: Mapping[str, Any],
        federation: Federation,
        make_clients: ClientsMaker = LocalClients.of_trainer,
    ) -> None:
        self.cfg, self.backbone, self.clip = cfg, backbone, clip
        self.datasets, self.federation = datasets, federation
        self.title = "+".join(dict.fromkeys(client.dataset for client in federation.clients.values()))
        self.data_hashes = hashes_of(federation)
        self._features = features_of(cfg, clip)
        made = [make_clients(cfg, name, clip, self._features, federation) for name in trainer_names(cfg)]
        self.clients = {clients.method: clients for clients in made}
        self.methods: Sequence[Method] = list(self.clients)

    @classmethod
    def load(
        cls, cfg: CfgNode, loader: Loader = load_dataset, make_clients: ClientsMaker = LocalClients.of_trainer
    ) -> "Simulation":
        """Read the data and the backbone that the config names, and deal the images to clients."""
        check_config(cfg)
        cfg = with_seed(cfg)
        datasets = load_datasets(cfg, cfg.DATASET.NAME, loader)
        targets = load_datasets(changed(cfg, _WHOLE_DATASET), cfg.DATASET.TARGETS, loader)
        first = next(iter(datasets.values()))
        cfg = with_sites_as_clients(cfg, first)
        backbone = cfg.MODEL.BACKBONE.NAME or getattr(first, "default_backbone", DatasetBase.default_backbone)
        clip = backbone_of(cfg, backbone)
        centralised = all(mode_of(cfg, name) == "centralised" for name in trainer_names(cfg))
        federation = make_federation(cfg, datasets, targets, centralised)
        return cls(cfg, backbone, clip, datasets | targets, federation, make_clients)

    def resume(self, folder: Path) -> None:
        """Nothing to take over: the config and the data give the same clients every time."""

    @contextmanager
    def joined(self, folder: Path) -> Iterator[dict[str, Any]]:
        classes, examples = self.federation.pooled()
        clients = len(self.federation.clients)
        log.info(
            f"{self.title}: {len(examples)} training images of {len(classes.names)} classes"
            f"{f', {clients} clients' if clients > 1 else ''}. "
            f"Backbone {backbone_title(self.backbone)} on {self.clip.device}. Writing to {folder}"
        )
        for notice in slow_precision(self.cfg.MODEL.PRECISION, self.clip.device):
            log.warning(notice)
        yield clients_record(self.federation)

    def encode(self, stopwatch: Stopwatch) -> None:
        clients, trained = self.federation.clients.values(), [method for method in self.methods if method.trains]
        is_augmented = augmentation_of(self.cfg, self.clip) is not None  # such images bypass the cache
        training = [method for method in trained if method.reads_training_images and not is_augmented]
        validating = trained if self.cfg.FED.VALIDATE_EVERY else []
        wanted = [
            (_pictures(self.federation.test_sets()), _parts_read(self.methods)),
            (_pictures(client.train for client in clients), _parts_read(training)),
            (_pictures(client.val for client in clients), _parts_read(validating)),
        ]
        with_patches = [picture for pictures, parts in wanted if "patches" in parts for picture in pictures]
        with stopwatch.timing("encode", "Encoding the images that the cache lacks"):
            self._features.budget_patches(with_patches, self.cfg.DATALOADER.PATCH_CACHE_GB)
            for pictures, parts in wanted:
                self._features.prepare(pictures, parts)

    def training(self, method: Method, folder: Path) -> tuple[Transport, Watch]:
        return self.clients[method].training(folder)

    def score(self, folder: Path, rounds: dict[str, list[Round]], stopwatch: Stopwatch) -> Measured:
        measured = Measured(rounds=rounds)
        for clients in self.clients.values():
            clients.score(folder, measured, stopwatch)
        return measured

    def facts(self, measured: Measured) -> Results:
        clients = self.federation.clients
        return {
            "images_encoded": self._features.computed,
            "device": str(self.clip.device),
            "official_split": self.cfg.PROTOCOL != "BRFL" and not unofficial(self.datasets),
            "test_images": {title: len(dataset.test or ()) for title, dataset in self.datasets.items()},
            "training_images": {name: len(client.train) for name, client in clients.items()},
            "label_counts": {
                name: dict(sorted(Counter(example.label for example in client.train).items()))
                for name, client in clients.items()
            },
        }


def simulated_run(
    chosen: Mapping[str, Any], preset: str = "", source: Source | None = None, messages: Log | None = None
) -> Runner:
    """A checked run, ready to execute, from the values that the user has `chosen` and a preset."""
    messages, stopwatch = messages or Log(), Stopwatch()
    with messages.listening(), stopwatch.timing("set-up"):
        backend = backend_for(lambda keys: resolve(chosen, preset, left_out=keys), Simulation.load)
    return Runner(backend, chosen, source, messages=messages, stopwatch=stopwatch)


def _pictures(image_sets: Iterable[Sequence[Example]]) -> list[Picture]:
    return [example.picture for examples in image_sets for example in examples]


def _parts_read(methods: Iterable[Method]) -> set[str]:
    return {part for method in methods for part in method.trainer.needs}
