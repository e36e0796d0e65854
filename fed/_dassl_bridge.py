"""Our engine as a trainer of Dassl's: its config and datasets in, our run out."""

import random
import sys
from pathlib import Path
from typing import Any

from dassl.config.defaults import _C as HOST_DEFAULTS
from dassl.data.datasets import DATASET_REGISTRY as HOST_DATASETS
from dassl.data.datasets import build_dataset
from yacs.config import CfgNode

from fed._config import resolve
from fed._datasets import dataset_class, load_dataset
from fed._errors import UserError
from fed._experiment import Experiment
from fed._keys import all_options
from fed._log import ending_cleanly
from fed._registry import TRAINER_REGISTRY
from fed._yaml import Values, changed, flatten, nest, read_yaml

_FROM_THE_BACKBONE = ("INPUT.SIZE", "INPUT.INTERPOLATION", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD")
_OF_A_HOST_DATASET = ("SEED", "DATASET.NAME", "DATASET.NUM_SHOTS", "DATASET.SUBSAMPLE_CLASSES")
_ONLY_PRINTING = ("VERSION", "VERBOSE", "TRAIN.PRINT_FREQ")
_ONLY_SPEED = ("DATALOADER.TEST.BATCH_SIZE",)


class _Hosted:
    """All that CoOp's train.py asks of a trainer."""

    def __init__(self, cfg: CfgNode) -> None:
        self._host_cfg, self._model_dir = cfg, ""
        host_log = getattr(getattr(sys.stdout, "file", None), "name", None)
        with ending_cleanly():
            chosen = _chosen_by_user(cfg)
            if ignored := [key for key in _FROM_THE_BACKBONE if key in chosen]:
                print(f"Not used, since sizes and preprocessing come from the backbone: {', '.join(ignored)}")
            ours = {key: value for key, value in chosen.items() if key in all_options()}
            resolved = resolve(ours, host_datasets=HOST_DATASETS.registered_names())
            self._experiment = Experiment(resolved, ours, self._load_dataset, Path(host_log) if host_log else None)

    def train(self) -> None:
        with ending_cleanly():
            self._experiment.run(self._model_dir)

    def test(self) -> None:
        with ending_cleanly():
            self._experiment.run(self._model_dir, eval_only=True)

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        with ending_cleanly():
            if epoch is not None:
                raise UserError("a fedprompt run keeps only its last round; drop --load-epoch")
        self._model_dir = directory

    def _load_dataset(self, cfg: CfgNode) -> Any:
        ours = dataset_class(cfg.DATASET.NAME)
        if ours._replaces_dassl or cfg.DATASET.NAME not in HOST_DATASETS.registered_names():
            return load_dataset(cfg)
        # The host draws its shots from this generator and saves them for the user's own baselines to train on.
        random.seed(cfg.SEED)
        asked = {key: value for key, value in flatten(cfg).items() if key in _OF_A_HOST_DATASET}
        try:
            dataset = build_dataset(changed(self._host_cfg, asked))
        except FileNotFoundError as error:
            raise UserError(f"{cfg.DATASET.NAME} needs {error.filename}, which is missing; check --root") from error
        for fact in ("template", "title", "_test_only"):
            if not hasattr(dataset, fact):
                setattr(dataset, fact, getattr(ours, fact))
        return dataset


def install(host_trainers: Any) -> None:
    present = flatten(HOST_DEFAULTS)
    missing = nest({key: option.default for key, option in all_options().items() if key not in present})
    _graft(missing, HOST_DEFAULTS)
    for name in set(TRAINER_REGISTRY.registered_names()) - set(host_trainers.registered_names()):
        host_trainers.register(type(name, (_Hosted,), {}))

    # The host's names win, whatever the import order: its own CoOp may register after ours.
    register = host_trainers._do_register

    def register_over_ours(name: str, obj: Any, force: bool = False) -> None:
        is_ours = name in host_trainers.registered_names() and _Hosted in getattr(
            host_trainers.get(name), "__mro__", ()
        )
        register(name, obj, force=force or is_ours)

    host_trainers._do_register = register_over_ours


def _graft(new: CfgNode, host: CfgNode) -> None:
    for key, value in new.items():
        if key in host:
            _graft(value, host[key])
        else:
            host[key] = value


def _chosen_by_user(cfg: CfgNode) -> Values:
    """What the user set. Our presets go beneath it, in place of Dassl's defaults (Adam at 3e-4)."""
    options, host_defaults, named = all_options(), flatten(HOST_DEFAULTS), _keys_on_command_line()
    chosen = {}
    for key, value in flatten(cfg).items():
        if key not in host_defaults:  # the checkout's own addition, for its own trainers or datasets
            continue
        is_changed = value != host_defaults[key]
        if key in options or key in _FROM_THE_BACKBONE:
            if is_changed or key in named:
                chosen[key] = value
        elif is_changed and not key.startswith(("TRAINER.", *_ONLY_PRINTING, *_ONLY_SPEED)):
            raise UserError(f"fedprompt's trainers do not honour {key}; leave it at {host_defaults[key]!r}")
    return chosen


def _keys_on_command_line() -> set[str]:
    """The host hands over only the merged config, which cannot show that a default was asked for by name."""
    keys = set(sys.argv[1:])
    for argument in sys.argv[1:]:
        path = Path(argument.rpartition("=")[2])
        if path.suffix in (".yaml", ".yml") and path.is_file():
            keys.update(read_yaml(path))
    return keys
