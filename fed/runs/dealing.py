"""From a config to its datasets and clients. It needs no backbone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.data.loading import Loader, load_dataset, load_datasets
from fed.data.sides import read_trained
from fed.evaluation.federation import Federation
from fed.evaluation.protocols import make_federation, with_sites_as_clients
from fed.runs.identity import hashes_of
from fed.runs.layout import CONFIG, stored_record
from fed.settings.dataset_names import FOLDER_DATASET, without_paths
from fed.settings.keys import default_values
from fed.settings.values import changed, flatten, nest
from fed.settings.yaml_files import read_yaml
from fed.utils.errors import UserError
from fed.utils.log import silenced

_WHOLE_DATASET = {"DATASET.NUM_SHOTS": -1, "DATASET.SUBSAMPLE_CLASSES": "all"}
_WHERE_IT_IS_NOW = "DATASET.NAME", "DATASET.ROOT", "DATASET.CLASS_NAMES"


def deal(
    cfg: CfgNode, centralised: bool, loader: Loader = load_dataset
) -> tuple[CfgNode, Mapping[str, Any], Federation]:
    """The config with its partition settled, all its datasets by title, and their images dealt to clients."""
    datasets = load_datasets(cfg, cfg.DATASET.NAME, loader)
    targets = load_datasets(changed(cfg, _WHOLE_DATASET), cfg.DATASET.TARGETS, loader)
    cfg = with_sites_as_clients(cfg, next(iter(datasets.values())))
    return cfg, datasets | targets, make_federation(cfg, datasets, targets, centralised)


def has_own_folders(values: Mapping[str, Any]) -> bool:
    """Whether these config values name a user's folder or table."""
    return any(FOLDER_DATASET in without_paths(values.get(key, "")) for key in ("DATASET.NAME", "DATASET.TARGETS"))


def can_give_sides(run: Path, cfg: CfgNode) -> bool:
    """Whether this earlier run tells the sides of the config's images: by its list, or else by the old rule."""
    return read_trained(run) is not None or _as_first_dealt(run, _where(cfg)) is not None


def trained_in(run: Path, cfg: CfgNode) -> set[str] | None:
    """The fingerprints of the user's own images that this run has trained on, or None if they cannot be told."""
    if (listed := read_trained(run)) is not None:
        return listed
    record = stored_record(run)
    if record.get("role") != "server" and not has_own_folders(record.get("settings", {})):
        return set()
    federation = _as_first_dealt(run, _where(cfg)) or _as_first_dealt(run, {})
    return federation.training_fingerprints() if federation else None


def trained_so_far(cfg: CfgNode, federation: Federation) -> set[str]:
    """The fingerprints of this run's training images, and of those of the earlier run whose split it keeps."""
    earlier = trained_in(Path(cfg.DATASET.SPLIT_FROM).expanduser(), cfg) if cfg.DATASET.SPLIT_FROM else None
    return federation.training_fingerprints() | (earlier or set())


def _where(cfg: CfgNode) -> dict[str, Any]:
    return {key: value for key, value in flatten(cfg).items() if key in _WHERE_IT_IS_NOW}


def _as_first_dealt(run: Path, moved: Mapping[str, Any]) -> Federation | None:
    """The first release kept no list. Its rule gives its clients again only if the data still has the run's hashes.

    Args:
        moved: the keys that say where the data is, in place of the run's own.
    """
    record = stored_record(run)
    if not (record and has_own_folders(record["settings"]) and (run / CONFIG).is_file()):
        return None
    then = nest(default_values() | read_yaml(run / CONFIG) | dict(moved) | {"DATASET.SPLIT_FROM": str(run)})
    try:
        with silenced():
            _, _, federation = deal(then, centralised=len(record["clients"]) == 1)
    except UserError:
        return None
    return federation if hashes_of(federation).items() <= record["settings"].items() else None
