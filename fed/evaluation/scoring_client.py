"""A client that scores its own streams. Only counts, readings and what an adapter shares leave it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fed.evaluation.federation import ClientData
from fed.evaluation.scoring import Evaluator, Row
from fed.federation.client import Client
from fed.federation.coordinator import GLOBAL
from fed.federation.messages import Message
from fed.federation.trainer import Classes
from fed.testtime.deployed import Deployed
from fed.testtime.hook import Hook
from fed.utils.files import read_json, write_json
from fed.utils.tensor_files import Tensors, prefixed, under, write_tensors

SCORES = "scores-{}.json"  # with the row's name
CALIBRATION = "calibration-{}.safetensors"  # with the adapter's name

_RECEIVED = "received/"  # in a message, before what an adapter's `combine` returned


class ScoringClient(Client):
    """A client that also holds validation images and test streams, and answers `validate`, `share` and `score`."""

    def __init__(self, name: str, data: ClientData, evaluator: Evaluator, folder: Path, in_memory: bool) -> None:
        super().__init__(name, data.train, data.classes, evaluator.setup, folder, in_memory)
        self._val, self._evaluator = data.val, evaluator
        # Clients share among the streams at one position, since under a partition by site their names differ.
        self._streams = [(at, *stream) for at, stream in enumerate(data.streams.items()) if stream[1]]

    def cohort_size(self, verb: str, message: Message) -> int:
        hook = self._evaluator.hooks.get(message.values["adapter"]) if verb == "score" else None
        if hook and hook.adapter.steps_in_cohorts:
            return self.setup.pool.cohort_size(self.classes)
        return super().cohort_size(verb, message)

    def kept_reply(self, verb: str, message: Message) -> Message | None:
        if verb == "score" and (file := self._scores_file(Row(**message.values))).exists():
            return Message(values=read_json(file)["streams"])
        return super().kept_reply(verb, message)

    def validate(self, message: Message) -> Message:
        if not self._val:
            return Message()
        score = self._evaluator.score(self.own_model(Row(""), message.tensors), self.classes, self._val)
        del score["classes"]
        return Message(values=score)

    def share(self, message: Message) -> Message:
        """What the row's adapter uploads. Each piece of each stream has a prefix, and the values list those."""
        row, shares = Row(**message.values), dict[str, Tensors]()
        model = self._calibrated(row, message.tensors)
        for at, name, examples in self._streams:
            pieces = self._evaluator.share(row.adapter, model, [one.picture for one in examples], self.name, name)
            shares |= {f"{at}/{number}/": tensors for number, tensors in enumerate(pieces)}
        tensors = {prefix + name: tensor for prefix, some in shares.items() for name, tensor in some.items()}
        return Message(tensors, {"pieces": list(shares)})

    def score(self, message: Message) -> Message:
        """Score one row of the table. The scores are kept, so that a resumed run does not adapt again."""
        row, evaluator, scores = Row(**message.values), self._evaluator, {}
        if row.adapter:
            model, known = self._calibrated(row, message.tensors), Tensors()
            for at, name, examples in self._streams:
                informed = replace(model, received=under(f"{_RECEIVED}{at}/", message.tensors))
                scores[name] = evaluator.score_adapted(row.adapter, informed, examples, self.name, name, known=known)
        else:
            own = self.own_model(row, message.tensors)
            scores = {name: evaluator.score(own, self.classes, examples) for _, name, examples in self._streams}
        by_class = {name: score.pop("classes") for name, score in scores.items()}  # which stay on the client
        write_json(self._scores_file(row), {"streams": scores, "classes": by_class})
        return Message(values=scores)

    def own_model(self, row: Row, received: Tensors) -> Tensors:
        """The tensors of the model that this row scores, given those in the server's message."""
        return self.personalised() if row.personalised else self.trained(_deployed_part(received))

    def deployed(self, row: Row, received: Tensors, classes: Classes) -> Deployed:
        """What the row's adapter is given, before any calibration."""
        pool, trained = self.setup.pool, self.trained(_deployed_part(received))
        common = pool.global_state(under(GLOBAL, received) or _deployed_part(received), trained, classes)
        return self._evaluator.deployed(common, self.personalised() if row.personalised else trained, classes)

    def _calibrated(self, row: Row, received: Tensors) -> Deployed:
        """With what the adapter keeps of the training images. That is stored for `predict`, which has none."""
        hook, model = self._evaluator.hooks[row.adapter], self.deployed(row, received, self.classes)
        if not hook.calibrates:
            return model
        calibration = hook.calibration(model, self.images[:], self.labels.clone(), self.setup.seed, self.name)
        write_tensors(self.folder / CALIBRATION.format(row.adapter), calibration)
        return replace(model, calibration={name: tensor.to(self.clip.device) for name, tensor in calibration.items()})

    def _scores_file(self, row: Row) -> Path:
        return self.folder / SCORES.format(row.name)


def combined(hook: Hook, replies: Mapping[str, Message], seed: int) -> dict[str, Tensors]:
    """The server's side of sharing: from the replies to `share`, what to add to each client's `score` message."""
    by_piece: dict[str, dict[str, Tensors]] = defaultdict(dict)
    for client, reply in replies.items():
        for piece in reply.values["pieces"]:
            by_piece[piece][client] = under(piece, reply.tensors)
    answers: dict[str, Tensors] = {client: {} for client in replies}
    for piece, shares in by_piece.items():
        for client, tensors in hook.combine(shares, seed, piece).items():
            answers[client] |= prefixed(_RECEIVED + piece, tensors)
    return answers


def _deployed_part(received: Tensors) -> Tensors:
    return {name: tensor for name, tensor in received.items() if not name.startswith((GLOBAL, _RECEIVED))}
