"""Which settings each stage reads. Runs that agree on them can share the stage, and rows can be averaged."""

from fed.settings.keys import method_node
from fed.settings.values import Values

_FINE_TUNING = "FED.FINETUNE_"
_SCORING = ("BRFL.", "TEST.", "DATASET.TARGETS", "test images")
_WHICH_ROWS = ("TRAINER.NAME", "TRAINER.ROWS")


def of_training(settings: Values, trainer: str) -> Values:
    """`trainer` is its config node."""
    later = (_FINE_TUNING, "TTA.", *_SCORING, *_WHICH_ROWS)
    return {
        key: value for key, value in settings.items() if not key.startswith(later) and method_node(key) in ("", trainer)
    }


def of_fine_tuning(settings: Values) -> Values:
    return {key: value for key, value in settings.items() if key.startswith(_FINE_TUNING)}


def of_row(settings: Values, trainer: str, personalised: bool, adapter: str) -> Values:
    """`trainer` and `adapter` are config nodes."""
    of_adapting = [f"{adapter}.", "TTA.VIEWS", "TTA.STREAM_LENGTH"] if adapter else []
    read = (*_SCORING, *([_FINE_TUNING] if personalised else []), *of_adapting)
    return of_training(settings, trainer) | {key: value for key, value in settings.items() if key.startswith(read)}
