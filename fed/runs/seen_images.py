"""Refuses loaded weights that were, or may have been, trained on images of the user's that this run would score."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fed.data.sides import side_of, summary_of
from fed.runs.backend import Backend
from fed.runs.dealing import trained_in, trained_so_far
from fed.utils.errors import UserError

_OR_UNSEEN = "or set DATASET.UNSEEN True if it never saw any of these images"


def check_run(run: Path, backend: Backend) -> None:
    if not (scored := _own_scored(backend)):
        return
    trained = trained_in(run, backend.cfg)
    if trained is None and not backend.cfg.DATASET.UNSEEN:
        raise UserError(
            f"{run} has no list of its training images, and its data has changed since or is elsewhere; "
            f"restore that data as it was, {_OR_UNSEEN}"
        )
    if trained and trained & scored:
        raise UserError(f"{run} trained on images that this run would score; set DATASET.SPLIT_FROM to it")


def check_export(file: Path, trained_on: Mapping[str, Any], backend: Backend) -> None:
    """`trained_on` is the export's summary of its training images, or empty if they could not be told."""
    scored = _own_scored(backend)
    if not scored or backend.cfg.DATASET.UNSEEN or trained_on.get("count") == 0:
        return
    keeps_sides = trained_on.get("by_content") and all(side_of(fingerprint) != "train" for fingerprint in scored)
    if not (keeps_sides or trained_on == summary_of(trained_so_far(backend.cfg, backend.federation))):
        raise UserError(
            f"{file} may have been trained on images that this run would score; give its run folder, {_OR_UNSEEN}"
        )


def _own_scored(backend: Backend) -> set[str]:
    """The fingerprints of the images that are scored. Empty if all the datasets are published ones."""
    if not any(getattr(dataset, "is_own_data", False) for dataset in backend.datasets.values()):
        return set()
    return backend.federation.scored_fingerprints()
