"""The server's checks on each kind of reply that a site may send. A failed check raises UserError with the reason."""

from collections.abc import Collection
from typing import Any

from fed.evaluation.safeguards import MOST_COUNTED
from fed.federation.messages import Message
from fed.runs.updating import UPDATE_COUNTS
from fed.utils.errors import UserError
from fed.utils.limits import MOST_CLASSES
from fed.utils.tensor_files import Tensors

COUNTS = "correct", "total"
UPDATE = "update/"  # among the rows of a site's scores, none of which has a slash in its name


# A site that fails sends one of these words instead of its error message, which could name its files.
REFUSALS = {
    "release": "its release of fedprompt cannot work with the server's",
    "message": "it found the server's message malformed, or past a limit",
    "settings": "it does not accept the settings, as when it lacks an --import",
    "trainer": "its --trainer does not allow every trainer of this run",
    "backbone": "its backbone is not the server's",
    "classes": "it has a class that is not in the run's list",
    "folder": "its run folder holds another run, or other images",
    "state": "its run folder lacks its earlier state",
    "update": "its --update is missing or wrong, or its images do not allow an update; its own output says which",
    "failed": "it failed, and its own output says why",
}


def check_plain(reply: Message, fields: Collection[str] = ()) -> None:
    """Check that the reply is not a refusal, and that its values have exactly the keys in `fields`."""
    if "refused" in reply.values:
        raise UserError(REFUSALS.get(str(reply.values["refused"]), REFUSALS["failed"]))
    if set(reply.values) != set(fields):
        raise UserError("its reply has the wrong fields")


def check_description(reply: Message) -> None:
    """Check a joining site's reply: it must give at least one class name and a positive number of training images."""
    check_plain(reply, ("classes", "examples"))
    classes, examples = reply.values["classes"], reply.values["examples"]
    is_list = isinstance(classes, list) and classes and all(isinstance(name, str) and name.strip() for name in classes)
    if not (is_list and _is_count(examples) and examples):
        raise UserError("it did not give its classes and its number of images")
    if len(classes) > MOST_CLASSES:
        raise UserError(f"it has {len(classes):,} classes, past the limit of {MOST_CLASSES:,}")


def check_upload(reply: Message, like: Tensors) -> None:
    """Check that an upload is finite, and has the same tensor names, shapes and dtypes as `like`."""
    check_plain(reply)
    check_tensors(reply.tensors, like, {})


def check_sums(reply: Message, like: Tensors) -> None:
    """Check a site's sums for the safeguards, which it may withhold: like `like`, and such as images can give."""
    check_upload(reply, like if reply.tensors else {})
    sums = {name: tensor.double() for name, tensor in reply.tensors.items()}
    features = sums.pop("features", None)
    is_possible = all(((tensor >= 0) & (tensor < MOST_COUNTED)).all() for tensor in sums.values())
    if not is_possible or (features is not None and (features.norm(dim=1) > 1.01 * sums["counts"]).any()):
        raise UserError("its sums are not those of images")


def check_tensors(found: Tensors, required: Tensors, optional: Tensors) -> None:
    """Check for finite tensors under all the `required` names and any `optional` ones, in their shapes and dtypes."""
    allowed = optional | required
    if not required.keys() <= found.keys() <= allowed.keys():
        raise UserError("its tensors have the wrong keys")
    for name, tensor in found.items():
        expected = allowed[name]
        if (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
            raise UserError(f"its {name} has the wrong shape or type")
        if not tensor.isfinite().all():
            raise UserError(f"its {name} is not finite")


def check_scores(reply: Message, rows: Collection[str], may_be_empty: bool = False) -> None:
    """Check that the reply has integer counts, with `correct` at most `total`, for exactly these table rows."""
    check_plain(reply, rows)
    for score in reply.values.values():
        is_counts = isinstance(score, dict) and set(score) == set(COUNTS) and all(map(_is_count, score.values()))
        if not (is_counts and score["correct"] <= score["total"]):
            raise UserError("its scores are not counts of correct answers")
        if not (score["total"] or may_be_empty):
            raise UserError("it scored no image")


def check_ending(reply: Message, rows: Collection[str]) -> None:
    """Check a site's last reply: its scores, and under `UPDATE` the counts of an update, if it has any."""
    values = dict(reply.values)
    counts = values.pop(UPDATE, None)
    check_scores(Message(values=values), rows)
    if counts is None:
        return
    if isinstance(counts, dict) and set(counts) == set(UPDATE_COUNTS) and all(map(_is_count, counts.values())):
        images, earlier, gained, lost = (counts[name] for name in UPDATE_COUNTS)
        if images and lost <= earlier <= images - gained:
            return
    raise UserError("its comparison with the earlier model is not counts of images")


def counts_of(score: dict[str, Any]) -> dict[str, int]:
    """The only part of a score that leaves a site: `correct` and `total`. Both are 0 for an empty score."""
    return {name: score.get(name, 0) for name in COUNTS}


def with_accuracy(counts: dict[str, int]) -> dict[str, Any]:
    """The counts with their accuracy; empty if no image was scored."""
    return counts | {"accuracy": 100 * counts["correct"] / counts["total"]} if counts["total"] else {}


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < MOST_COUNTED
