"""The run folder: the only state that a run has."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import yaml
from yacs.config import CfgNode

from fed.evaluation.federation import Federation
from fed.federation.loop import rounds_done
from fed.runs.initial_weights import WEIGHTS
from fed.runs.method import CHECKPOINT, Method, trainer_names
from fed.settings.dataset_names import without_paths
from fed.settings.keys import all_options, default_values
from fed.settings.registry import ADAPTER_REGISTRY, TRAINER_REGISTRY
from fed.settings.stages import differences, of_fine_tuning, of_training
from fed.settings.values import Values, flatten, method_node, names
from fed.utils.errors import UserError
from fed.utils.files import FORMAT, build_folder, read_json, remove_partial_files, write_bytes, write_json
from fed.utils.hashing import digest

RECORD, CONFIG, RESULTS, LOG = "run.json", "config.yaml", "results.json", "log.txt"
EVENTS = "tensorboard"

_LOCK = ".lock"
_PATHS = ("MODEL.BACKBONE.NAME", "MODEL.INIT_WEIGHTS", "DATASET.CLASS_NAMES")
_HASHES = ("images", "test images", "backbone")


def settings_of(cfg: CfgNode, federation: Federation, backbone: str) -> Values:
    """All that the results depend on. Data and weights are known by their content, so either may move."""
    settings = {key: value for key, value in keys_of(cfg).items() if key not in _PATHS}
    settings |= {key: without_paths(settings[key]) for key in ("DATASET.NAME", "DATASET.TARGETS") if key in settings}
    hashes = federation.training_identity(), federation.test_identity(), backbone
    return json.loads(json.dumps(settings)) | dict(zip(_HASHES, hashes, strict=True))


def keys_of(cfg: CfgNode) -> Values:
    """The keys that the results depend on.

    Those at their defaults are left out, so that a key added by a later release leaves a folder as it was.
    """
    used = [TRAINER_REGISTRY.get(name) for name in trainer_names(cfg)]
    used += [ADAPTER_REGISTRY.get(name) for name in names(cfg.TTA.METHODS)]
    nodes, options = {"", *(kind.config_node() for kind in used)}, all_options()
    return {
        key: value
        for key, value in flatten(cfg).items()
        if value != options[key].default and not options[key].may_change and method_node(key) in nodes
    }


def only_keys(settings: Values) -> Values:
    return {key: value for key, value in settings.items() if key not in (*_HASHES, WEIGHTS)}


def locate(output_dir: str, dataset: str, trainer: str, settings: Values) -> Path:
    """Fill in OUTPUT_DIR's placeholders. Runs that differ only in their seed have the same {settings}."""
    alike = {key: value for key, value in settings.items() if key not in ("SEED", "images", "test images", WEIGHTS)}
    fields = {"dataset": dataset, "trainer": trainer, "settings": digest(alike)[:8], "seed": settings["SEED"]}
    for field, value in fields.items():
        output_dir = output_dir.replace(f"{{{field}}}", str(value))
    return Path(output_dir).expanduser()


def stored_settings(folder: Path) -> Values | None:
    return read_json(folder / RECORD)["settings"] if (folder / RECORD).is_file() else None


@contextmanager
def claim(folder: Path, cfg: CfgNode, settings: Values, about: Mapping[str, Any], hosted: bool) -> Iterator[None]:
    """Hold the folder for one run: a new one, or the same one again."""
    with locked(folder):
        check_fit(folder, settings, about["methods"], hosted)
        begin(folder, cfg, settings, about)
        yield


def locked(folder: Path) -> AbstractContextManager[object]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"another run is using {folder}; wait for it, or set another OUTPUT_DIR") from None
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}); set another OUTPUT_DIR") from error


def check_fit(folder: Path, settings: Values, methods: Iterable[str] = (), hosted: bool = False) -> None:
    if (stored := stored_settings(folder)) is None:
        if name := _foreign_file(folder, hosted, methods):
            raise UserError(f"{folder} holds a {name} that is not from fedprompt; set another OUTPUT_DIR")
    elif changes := differences(stored, settings, default_values()):
        raise UserError(f"{folder} holds a run with other settings ({changes}); set another OUTPUT_DIR")


def begin(folder: Path, cfg: CfgNode, settings: Values, about: Mapping[str, Any]) -> None:
    if not (folder / RECORD).is_file():
        write_json(folder / RECORD, {"settings": settings, **about})
    remove_partial_files(folder)
    if not (folder / CONFIG).exists():
        tree = {"format": FORMAT, **json.loads(json.dumps(cfg))}
        write_bytes(folder / CONFIG, yaml.safe_dump(tree, allow_unicode=True, sort_keys=False).encode())


def about_clients(federation: Federation) -> dict[str, Any]:
    """For the run's record."""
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


def is_in_use(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / _LOCK).acquire(blocking=False):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # a folder that we may not write to
        return False


def obstacle(source: Path, settings: Values, method: Method, finished: bool) -> str:
    """Why this method cannot take its training from the run in `source`; nothing if it can."""
    record = read_json(source / RECORD)
    if changes := differences(
        of_training(record["settings"], method.node), of_training(settings, method.node), default_values()
    ):
        return f"was trained with other settings ({changes})"
    is_there = record["methods"].get(method.name) == method.node and (method.is_trained(source) or not finished)
    return "" if is_there else f"holds no {'finished ' * finished}{method.name}"


def adopt(source: Path, folder: Path, method: Method, settings: Values) -> None:
    """Copy a method's training from an earlier run, and its fine-tuning too if that had the same settings."""
    there, here = (run / method.name / CHECKPOINT for run in (source, folder))
    if not there.exists() or (here.exists() and rounds_done(here) >= rounds_done(there)):
        return
    tuned_alike = of_fine_tuning(stored_settings(source) or {}) == of_fine_tuning(settings)
    left = shutil.ignore_patterns(".*", "scores-*", "calibration-*", *(() if tuned_alike else ("personalised.*",)))
    shutil.rmtree(folder / method.name, ignore_errors=True)  # the first rounds, at most, of the same training
    copy = partial(shutil.copytree, source / method.name, ignore=left, dirs_exist_ok=True)
    build_folder(folder / method.name, copy)


def _foreign_file(folder: Path, hosted: bool, methods: Iterable[str]) -> str:
    """Under CoOp's train.py a log is begun before we are, so there only a run that got somewhere is a sign."""
    signs = [CONFIG, RESULTS, "prompt_learner", *methods]  # CoOp too names folders after its trainers
    if not hosted or ((folder / LOG).is_file() and b"=> result" in (folder / LOG).read_bytes()):
        signs.append(LOG)
    return next((name for name in signs if (folder / name).exists()), "")
