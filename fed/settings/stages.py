"""Which settings each stage depends on. Runs that agree on them can share the stage, and rows can be averaged.

A run's settings are its config values, and hashes of the inputs that it knows by their content.
"""

from collections.abc import Collection

from fed.settings.keys import ENGINE_OPTIONS
from fed.settings.options import Stage
from fed.settings.values import Values, as_stored, method_node

TRAINING_IMAGES, TEST_IMAGES, BACKBONE, LOADED_WEIGHTS = "images", "test images", "backbone", "loaded weights"
HASHES = TRAINING_IMAGES, TEST_IMAGES, BACKBONE, LOADED_WEIGHTS
WRAPPED_PREFIX = "Dassl's "  # before each key that only a wrapped trainer of Dassl's reads
VARY_BY_SEED = "SEED", TRAINING_IMAGES, TEST_IMAGES, LOADED_WEIGHTS
_CODE = "code of "

_UP_TO_TRAINING = Stage.READING, Stage.DEALING, Stage.TRAINING


def code_key(prefix: str, class_name: str) -> str:
    """The setting that holds the hash of a user's class. With its config node as `prefix`, it has that node's stage."""
    return f"{prefix}.{_CODE}{class_name}"


def is_code(setting: str) -> bool:
    return f".{_CODE}" in setting


def without_code(settings: Values) -> Values:
    return {key: value for key, value in settings.items() if not is_code(key)}


def stage_of(setting: str) -> Stage:
    """It needs no registry, so it also serves for the stored settings of a method that is not imported."""
    if setting in ENGINE_OPTIONS:
        return ENGINE_OPTIONS[setting].stage
    if setting == TEST_IMAGES:
        return Stage.SCORING
    return Stage.ADAPTING if method_node(setting).startswith("TTA.") else Stage.TRAINING


def of_training(settings: Values, trainer: str) -> Values:
    """The settings that training depends on. `trainer` is a config node."""
    return _read_by(settings, _UP_TO_TRAINING, [trainer])


def of_fine_tuning(settings: Values) -> Values:
    """The settings that fine-tuning adds to those of training."""
    return _read_by(settings, [Stage.FINE_TUNING])


def of_row(settings: Values, trainer: str, personalised: bool, adapter: str) -> Values:
    """The settings that one row of the table depends on. `trainer` and `adapter` are config nodes."""
    stages = [*_UP_TO_TRAINING, Stage.SCORING]
    stages += [Stage.FINE_TUNING] if personalised else []
    stages += [Stage.ADAPTING] if adapter else []
    return _read_by(settings, stages, [trainer, adapter])


def differences(there: Values, here: Values, defaults: Values) -> str:
    """How two runs' settings differ, for a message; empty if they do not. A key that one lacks is at its default.

    A changed key may well change the images or the code too, so the hashes are mentioned only if no key differs.
    """
    keys, hashes, defaults = [], [], as_stored(defaults)
    for key in sorted(there | here):
        old, new = there.get(key, defaults.get(key)), here.get(key, defaults.get(key))
        if old == new:
            continue
        if key in HASHES or is_code(key):
            hashes.append(f"not the same {key.rpartition('.')[2]}")
        else:
            old, new = ("not set" if value is None else repr(value) for value in (old, new))
            keys.append(f"{key} is {old} there and {new} here")
    return ", ".join(keys or hashes)


def _read_by(settings: Values, stages: Collection[Stage], nodes: Collection[str] = ()) -> Values:
    return {
        key: value for key, value in settings.items() if stage_of(key) in stages and method_node(key) in ("", *nodes)
    }
