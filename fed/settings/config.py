"""From presets, YAML files and overrides to one checked, frozen config."""

import math
from ast import literal_eval
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.settings.dassl_keys import DASSL_OPTIONS, is_for_dassls_trainers, refuse_unhonoured
from fed.settings.dataset_names import dataset_entries, registered_name
from fed.settings.keys import DOMAIN_KEYS, PROTOCOL_VALUES, all_options, default_values
from fed.settings.options import Option, check_size
from fed.settings.registry import ADAPTER_REGISTRY, DATASET_REGISTRY, SERVER_REGISTRY, TRAINER_REGISTRY
from fed.settings.values import Values, changed, names
from fed.settings.yaml_files import read_yaml, shipped
from fed.utils.errors import UserError, unknown
from fed.utils.files import path_from
from fed.utils.templates import SEPARATOR

DEFAULT_PRESET = "vit_b16"
WRAPPER = "Federated"  # the trainer that runs one of Dassl's
_TRANSFORMS = ("random_resized_crop", "random_flip", "normalize")
_PATH_KEYS = (
    *("OUTPUT_DIR", "RESUME", "MODEL.BACKBONE.NAME", "MODEL.INIT_WEIGHTS"),
    *("DATASET.ROOT", "DATASET.CLASS_NAMES", "DATASET.SPLIT_FROM"),
)


def resolve(
    chosen: Mapping[str, Any], preset: str = "", host_datasets: Collection[str] = (), left_out: Collection[str] = ()
) -> CfgNode:
    """The config of a run, from the values that the user has `chosen` and the name or path of a preset.

    Later wins: the defaults, the protocol's values, the trainer's, the preset, the dataset's, and the user's.
    The keys in `left_out` are not taken from a shipped preset, nor are its rates if the user has set OPTIM.LR.
    """
    options = all_options()
    refuse_unhonoured(dassl_values(chosen))
    unread = {key for key in chosen if key in DASSL_OPTIONS or (key not in options and is_for_dassls_trainers(key))}
    chosen = {key: _typed(key, value, options) for key, value in chosen.items() if key not in unread}
    if not names(chosen.get("DATASET.NAME", "")):
        raise UserError("DATASET.NAME is not set; pass --dataset with a folder, or a name from `fedprompt list`")
    chosen = _implied_protocol(chosen) | chosen
    if not names(chosen.get("TRAINER.NAME", "")):
        chosen = _with_default_trainer(chosen)
    _check_wrapping(chosen)
    trainer = TRAINER_REGISTRY.require(chosen["TRAINER.NAME"])
    datasets = dataset_entries(chosen["DATASET.NAME"], host_datasets)
    preset_file = _preset_file(trainer, preset)

    def merged(*layers: Values) -> Values:
        return {key: _typed(key, value, options) for layer in layers for key, value in layer.items()}

    defaults = default_values()
    of_preset = read_yaml(preset_file) if preset_file else {}
    if preset_file in presets(trainer).values():
        if "OPTIM.LR" in chosen:
            left_out = {*left_out, *_rates_that_follow_training(options)}
        of_preset = {key: value for key, value in of_preset.items() if key not in left_out}
    of_method = merged(trainer.preset, of_preset)
    ours = [name for name in map(registered_name, datasets) if name in DATASET_REGISTRY.registered_names()]
    of_data = merged(*(DATASET_REGISTRY.get(name).preset for name in ours))
    settled = defaults | of_method | of_data | chosen
    of_method |= merged(_for_backbone(preset_file, settled["MODEL.BACKBONE.NAME"]))
    beneath = defaults | PROTOCOL_VALUES.get(settled["PROTOCOL"], {}) | of_method | of_data
    beneath |= {key: option.default for key, option in options.items() if option.yielding_key(key) in chosen}
    beneath["TRAINER.ROWS"] = _with_subclass(beneath["TRAINER.ROWS"], trainer)
    values = beneath | chosen
    values["DATASET.NAME"] = ",".join(datasets)
    values["DATASET.TARGETS"] = ",".join(dataset_entries(values["DATASET.TARGETS"], host_datasets))
    _check(values, options)
    return changed(CfgNode(), values)


def checked(chosen: Mapping[str, Any]) -> Values:
    """These keys alone, converted to their types and checked. No preset or default is added."""
    options = all_options()
    values = {key: _typed(key, value, options) for key, value in chosen.items()}
    _check(default_values() | values, options)
    return values


def stored_values(stored: Mapping[str, Any]) -> Values:
    """Values from a file, each in its type and within its bounds. Keys of unregistered classes are left out."""
    options = all_options()
    values = {key: _typed(key, value, options) for key, value in stored.items() if key in options}
    for key, value in values.items():
        options[key].check(key, value)
    return values


def dassl_values(chosen: Mapping[str, Any]) -> Values:
    """The chosen values whose keys belong to Dassl and not to us, in their types."""
    return {key: _typed(key, value, DASSL_OPTIONS) for key, value in chosen.items() if key in DASSL_OPTIONS}


def presets(trainer: Any) -> dict[str, Path]:
    """A trainer's YAML files by stem, or else those of the nearest trainer that it extends."""
    for base in trainer.__mro__:
        if found := shipped("trainers", vars(base).get("presets_from", base.__name__)):
            return {stem: path for stem, path in found.items() if "." not in stem}
    return {}


def _implied_protocol(chosen: Values) -> Values:
    """As in Dassl, naming domains is enough to train on some and test on others."""
    sources, targets = (chosen.get(key, ()) for key in DOMAIN_KEYS)
    protocol = "single_source" if len(sources) == 1 else "leave_one_domain_out"
    return {"PROTOCOL": protocol} if sources or targets else {}


def _with_default_trainer(chosen: Values) -> Values:
    """Tally beside zero-shot. Any partition gives Tally the same model, so data without sites stays with one client."""
    is_whole = chosen.get("PROTOCOL", "official") == "official" and not chosen.get("FED.PARTITION")
    defaults = {"TRAINER.ROWS": "ZeroshotCLIP,Tally"} | ({"FED.NUM_CLIENTS": 1} if is_whole else {})
    return defaults | chosen | {"TRAINER.NAME": "Tally"}


def _with_subclass(rows: str, trainer: type) -> str:
    """A preset's rows, with the named trainer in the place of the one that it extends."""
    nearest = next((base.__name__ for base in trainer.__mro__ if base.__name__ in names(rows)), None)
    return ",".join(trainer.__name__ if row == nearest else row for row in names(rows))


def _preset_file(trainer: type, name: str) -> Path | None:
    available = presets(trainer)
    if name.endswith((".yaml", ".yml")):
        return path_from(name, "the preset")
    if name not in ("", DEFAULT_PRESET, *available):
        cure = f"use {', '.join(available or [DEFAULT_PRESET])} or the path of a YAML file"
        raise unknown(f"{trainer.__name__} preset (CFG)", name, available, cure)
    return available.get(name or DEFAULT_PRESET)


def _rates_that_follow_training(options: Mapping[str, Any]) -> list[str]:
    """The learning rates whose default, -1, stands for the training rate."""
    return [key for key, option in options.items() if key.endswith("LR") and option.default == -1]


def _for_backbone(preset: Path | None, backbone: str) -> Values:
    """Good rates differ by backbone, so PRESET.BACKBONE.yaml amends PRESET.yaml for the backbone of that name."""
    if not (preset and backbone):
        return {}
    amendment = preset.parent / f"{preset.stem}.{Path(backbone).name}{preset.suffix}"
    return read_yaml(amendment) if amendment in preset.parent.iterdir() else {}


def _typed(key: str, value: Any, options: Mapping[str, Any]) -> Any:
    """The value in its key's type. Text is parsed for any key that is not text itself."""
    if key not in options:
        raise unknown("config key", str(key), options, "docs/reference/keys.md and methods.md list them")
    check_size(key, value)
    kind, given = type(options[key].default), value
    if kind is str:
        if isinstance(value, list | tuple):
            return (SEPARATOR if options[key].lists_templates else ",").join(map(str, value))
        return str(value)
    if isinstance(value, str):
        parse = kind if kind in (int, float) else literal_eval
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last two: deep nesting
            value = parse(value.capitalize() if kind is bool else value)
        check_size(key, value)
    if key in DOMAIN_KEYS and isinstance(value, int | float):  # a domain whose name is a number
        value = str(given)
    if kind is tuple and isinstance(value, str):  # a list of words without quotes
        value = names(value.strip("[]()"))
    if (kind, type(value)) in ((float, int), (tuple, list), (list, tuple)):
        value = kind(value)
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        wanted = {int: "a whole number", float: "a number", bool: "True or False"}.get(kind, "a list in brackets")
        raise UserError(f"{key} is {given!r}; it must be {wanted}")
    return value


def _check_wrapping(chosen: Mapping[str, Any]) -> None:
    is_asked_for = WRAPPER in (chosen["TRAINER.NAME"], *names(chosen.get("TRAINER.ROWS", "")))
    if is_asked_for and WRAPPER not in TRAINER_REGISTRY.registered_names():
        raise UserError(f"{WRAPPER} wraps a trainer of Dassl's; run it from a CoOp checkout that imports fed.dassl")
    if is_asked_for != bool(chosen.get("FED.TRAINER")):
        raise UserError(f"FED.TRAINER names the trainer of Dassl's that --trainer {WRAPPER} runs; set both or neither")


def _check(values: Values, options: Mapping[str, Option]) -> None:
    for key, value in values.items():
        options[key].check(key, value)
    for key in _PATH_KEYS:
        path_from(values[key], key)
    for name in names(values["TTA.METHODS"]):
        ADAPTER_REGISTRY.require(name)
    for name in names(values["TRAINER.ROWS"]):
        TRAINER_REGISTRY.require(name)
    SERVER_REGISTRY.require(values["FED.SERVER"])
    for name in values["INPUT.TRANSFORMS"]:
        if name not in _TRANSFORMS:
            raise unknown("INPUT.TRANSFORMS entry", str(name), _TRANSFORMS)
    if values["FED.DP_NOISE"] and not values["FED.DP_CLIP"]:
        raise UserError("FED.DP_NOISE is a multiple of FED.DP_CLIP, which is 0; set that too")
    scale = values["INPUT.RRCROP_SCALE"]
    if not (len(scale) == 2 and all(type(end) in (int, float) for end in scale) and 0 < scale[0] <= scale[1] <= 1):
        raise UserError(f"INPUT.RRCROP_SCALE is {scale}; it must be two rising shares of the area, as in (0.08, 1.0)")
