"""Lets a run of the first release resume by its own command, though the shipped presets have gained rates since."""

import logging
from collections.abc import Callable, Collection
from typing import TypeVar

from yacs.config import CfgNode

from fed.runs.backend import Backend
from fed.runs.identity import current_settings, keys_of, locate
from fed.runs.layout import PRESETS, stored_record
from fed.settings.stages import HASHES
from fed.settings.values import Values, changed, flatten

log = logging.getLogger(__name__)

# The first release set these keys in no preset, bar the files for one backbone, which apply as they did.
_ADDED = "TRAINER.PROMPTFL.LR", "FED.FINETUNE_LR", "TTA.COTE.HIGH_LR", "TTA.COTE.LOW_LR", "TTA.PL.LR"

AnyBackend = TypeVar("AnyBackend", bound=Backend)


def backend_for(
    make_config: Callable[[Collection[str]], CfgNode], make_backend: Callable[[CfgNode], AnyBackend]
) -> AnyBackend:
    """A command's back end, with today's presets unless the first release began this same command's run.

    Args:
        make_config: resolves the command's config, given the keys to leave out of a shipped preset.
        make_backend: makes the back end from a config.
    """
    backend = make_backend(make_config(()))
    now, then = flatten(backend.cfg), flatten(make_config(_ADDED))
    if not (earlier := {key: then[key] for key in _ADDED if then[key] != now[key]}):
        return backend

    cfg = changed(backend.cfg, earlier)
    settings = {key: value for key, value in current_settings(backend).items() if key not in earlier}
    settings |= {key: value for key, value in keys_of(cfg).items() if key in earlier}
    record = stored_record(folder := locate(cfg, backend.title, settings))
    if not record or PRESETS in record or _keys(record["settings"]) != _keys(settings):
        return backend
    log.warning(
        f"{folder} holds a run of the first release, which keeps the rates in its config.yaml. "
        "For today's preset, move that folder away or set another OUTPUT_DIR."
    )
    return make_backend(cfg)


def _keys(settings: Values) -> Values:
    """Without the hashes of the images and weights, which the run checks when it opens the folder."""
    return {key: value for key, value in settings.items() if key not in HASHES}
