"""From a config to its datasets and clients. It needs no backbone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.data.loading import Loader, load_dataset, load_datasets
from fed.data.sides import read_list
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
    """Whether this earlier run tells the sides of the config's images: by its list, or else by the old rule.

    The first release kept no list. Its rule gives its sides again only if the data still has the run's hashes.
    """
    if read_list(run):
        return True
    record = stored_record(run)
    if not (record and has_own_folders(record["settings"]) and (run / CONFIG).is_file()):
        return False
    now = {key: value for key, value in flatten(cfg).items() if key in _WHERE_IT_IS_NOW}
    then = nest(default_values() | read_yaml(run / CONFIG) | now | {"DATASET.SPLIT_FROM": str(run)})
    try:
        with silenced():
            _, _, federation = deal(then, centralised=len(record["clients"]) == 1)
    except UserError:
        return False
    return hashes_of(federation).items() <= record["settings"].items()
