"""What identifies a run: the settings that its results depend on, and the folder that they name."""

import secrets
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.evaluation.federation import Federation
from fed.runs.backend import Backend
from fed.runs.layout import stored_record
from fed.runs.lineup import trainer_names
from fed.settings.dataset_names import without_paths
from fed.settings.keys import all_options, engine_keys
from fed.settings.registry import ADAPTER_REGISTRY, TRAINER_REGISTRY
from fed.settings.stages import BACKBONE, TEST_IMAGES, TRAINING_IMAGES, VARY_BY_SEED
from fed.settings.values import Values, as_stored, changed, flatten, method_node, names
from fed.utils.hashing import digest


def current_settings(backend: Backend) -> Values:
    """All that the results depend on. Images and weights count by their content, so their files may move."""
    paths = engine_keys(lambda option: option.names_content)
    settings = {key: value for key, value in keys_of(backend.cfg).items() if key not in paths}
    settings |= {key: without_paths(settings[key]) for key in ("DATASET.NAME", "DATASET.TARGETS") if key in settings}
    of_methods = {key: value for method in backend.methods for key, value in method.settings.items()}
    return as_stored(settings) | backend.data_hashes | {BACKBONE: backend.clip.identity} | of_methods


def keys_of(cfg: CfgNode) -> Values:
    """The config values that the results depend on.

    Those at their defaults are left out, so that a key added by a later release does not change a run's identity.
    """
    used = [TRAINER_REGISTRY.get(name) for name in trainer_names(cfg)]
    used += [ADAPTER_REGISTRY.get(name) for name in names(cfg.TTA.METHODS)]
    nodes, options = {"", *(kind.config_node() for kind in used)}, all_options()
    return {
        key: value
        for key, value in flatten(cfg).items()
        if value != options[key].default and not options[key].may_change and method_node(key) in nodes
    }


def hashes_of(federation: Federation) -> Values:
    """The settings that stand for the content of the training and test images."""
    return {TRAINING_IMAGES: federation.training_identity(), TEST_IMAGES: federation.test_identity()}


def locate(cfg: CfgNode, dataset: str, settings: Values) -> Path:
    """OUTPUT_DIR with its placeholders filled in. Runs that differ only in their seed have the same {settings}."""
    alike = {key: value for key, value in settings.items() if key not in VARY_BY_SEED}
    fields = {"dataset": dataset, "trainer": cfg.TRAINER.NAME, "settings": digest(alike)[:8], "seed": cfg.SEED}
    output_dir = cfg.OUTPUT_DIR
    for field, value in fields.items():
        output_dir = output_dir.replace(f"{{{field}}}", str(value))
    return Path(output_dir).expanduser()


def with_seed(cfg: CfgNode) -> CfgNode:
    """As in Dassl, a negative seed asks for a random one. A folder keeps the seed drawn, so its run can resume."""
    if cfg.SEED >= 0:
        return cfg
    record = stored_record(Path(cfg.OUTPUT_DIR).expanduser())
    return changed(cfg, {"SEED": record["settings"]["SEED"] if record else secrets.randbelow(2**31)})


def backbone_title(backbone: str) -> str:
    """Its name in a table, which for a path is the last part."""
    return Path(backbone).resolve().name if Path(backbone).exists() else backbone


def clients_record(federation: Federation) -> dict[str, Any]:
    """The class lists and the clients, as the run's record holds them."""
    class_lists = federation.class_lists()
    return {
        "class_lists": list(map(vars, class_lists)),
        "clients": {
            name: {
                "dataset": client.dataset,
                "class_list": class_lists.index(client.classes),
                "site": client.site,
                "training_images": len(client.train),
            }
            for name, client in federation.clients.items()
        },
    }
