"""Lets a command find the run that it began, where its config alone would give another seed or other rates."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from yacs.config import CfgNode

from fed.runs.backend import Backend
from fed.runs.identity import current_settings, locate
from fed.runs.layout import PRESETS, stored_record
from fed.settings.stages import HASHES, without_code
from fed.settings.values import Values, changed, flatten

log = logging.getLogger(__name__)

# The first release set these keys in no preset, bar the files for one backbone, which apply as they did.
_ADDED = "TRAINER.PROMPTFL.LR", "FED.FINETUNE_LR", "TTA.COTE.HIGH_LR", "TTA.COTE.LOW_LR", "TTA.PL.LR"

AnyBackend = TypeVar("AnyBackend", bound=Backend)


def backend_for(
    make_config: Callable[[Collection[str]], CfgNode], make_backend: Callable[[CfgNode], AnyBackend]
) -> AnyBackend:
    """A command's back end. The run's folder is known only once the data is read, so it may be made twice.

    It takes the seed that an earlier attempt drew, and the first release's rates if that release began the run.

    Args:
        make_config: resolves the command's config, given the keys to leave out of a shipped preset.
        make_backend: makes the back end from a config.
    """
    asked = make_config(())
    backend = make_backend(asked)

    def placed(cfg: CfgNode) -> tuple[CfgNode, Path]:
        folder = locate(cfg, backend.title, current_settings(backend, cfg))
        record = stored_record(folder) if asked.SEED < 0 else {}
        return changed(cfg, {"SEED": record["settings"]["SEED"]}) if record else cfg, folder

    cfg, _ = placed(backend.cfg)
    now, then = flatten(backend.cfg), flatten(make_config(_ADDED))
    if rates := {key: then[key] for key in _ADDED if then[key] != now[key]}:
        as_first, folder = placed(changed(backend.cfg, rates))
        record = stored_record(folder)
        if record and PRESETS not in record and _keys(record["settings"]) == _keys(current_settings(backend, as_first)):
            log.warning(
                f"{folder} holds a run of the first release, which keeps the rates in its config.yaml. "
                "For today's preset, move that folder away or set another OUTPUT_DIR."
            )
            cfg = as_first
    return backend if cfg == backend.cfg else make_backend(cfg)


def _keys(settings: Values) -> Values:
    """Without the hashes of the images, weights and code, which the run checks when it opens the folder."""
    return {key: value for key, value in without_code(settings).items() if key not in HASHES}
