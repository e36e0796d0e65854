"""The one evaluator. On a client's own streams it runs on the client, and only counts and readings leave it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, mode

import torch
from torch import Tensor

from fed.clip.cohorts import Result, Routine, alone
from fed.data.images import Picture
from fed.data.streams import Example
from fed.evaluation.federation import ClientData, HeldOut
from fed.evaluation.metrics import Score, measure, summed
from fed.federation.client import Client, ClientSetup
from fed.federation.messages import Message
from fed.federation.server import FedAvg
from fed.federation.trainer import Classes
from fed.federation.trainer_pool import TrainerPool
from fed.testtime.adapter import Deployed, Readings, Stream
from fed.testtime.hook import Hook, clip_prompt
from fed.utils.files import read_json, write_json
from fed.utils.tensor_files import Tensors, write_tensors

SCORES = "scores-{}.json"  # with the row's name
CALIBRATION = "calibration-{}.safetensors"  # with the adapter's name


@dataclass(frozen=True)
class Row:
    """A row of the table: a trained model, perhaps fine-tuned on each client, perhaps with an adapter."""

    name: str
    personalised: bool = False
    adapter: str = ""


@dataclass(frozen=True)
class Evaluator:
    """Scores a model on labelled images, with or without an adapter. The labels never reach the model."""

    setup: ClientSetup
    hooks: Mapping[str, Hook]  # by adapter name
    views: int
    lr: float
    chunk: int
    stream_length: int = 0  # after which an adapter starts afresh

    def score(
        self, row: Row, trained: Tensors, own: Tensors, classes: Classes, examples: Sequence[Example], *occasion: str
    ) -> Score:
        return self.alone(partial(self.scoring, row, trained, own, classes, examples, *occasion))

    def alone(self, work: Callable[[], Routine[Result]]) -> Result:
        """Run a routine outside any cohort. It starts again if the GPU runs out of memory."""
        clip = self.setup.pool.trainer.clip
        return clip.budget.retrying(lambda: alone(clip.text, work()))

    def scoring(
        self,
        row: Row,
        trained: Tensors,
        own: Tensors,
        classes: Classes,
        examples: Sequence[Example],
        *occasion: str,
        known: Tensors | None = None,
        calibration: Tensors | None = None,
    ) -> Routine[Score]:
        """Score one row on one stream.

        Args:
            trained: the client's model after the last round.
            own: its model after fine-tuning; without any, the same.
            occasion: names the stream, and seeds the adapter.
            known: an adapter's results for single images. Streams of one model and class list may share it.
            calibration: what the adapter kept of the client's training images.
        """
        setup, pictures = self.setup, [example.picture for example in examples]
        if not row.adapter:
            logits = setup.pool.logits(own, classes, setup.features.batch(pictures))
            return measure(logits.softmax(1), examples, classes)
        deployed = self.deployed(trained, own, classes, calibration)
        probabilities, readings = yield from self.adapting(row.adapter, deployed, pictures, *occasion, known=known)
        return readings | measure(probabilities, examples, classes)

    def adapting(
        self,
        adapter: str,
        deployed: Deployed,
        pictures: Sequence[Picture],
        *occasion: str,
        known: Tensors | None = None,
    ) -> Routine[tuple[Tensor, Readings]]:
        """The adapter's probabilities, [N, C], and its readings."""
        seed, length, results = self.setup.seed, self.stream_length or len(pictures), []
        for first in range(0, len(pictures), length):
            stream = Stream(pictures[first : first + length], self.setup.features, seed, self.views, known)
            place = (*occasion, first) if first else occasion
            results.append((yield from self.hooks[adapter].running(deployed, stream, seed, *place)))
        probabilities, readings = zip(*results, strict=True)
        return torch.cat(probabilities), _typical(readings)

    def deployed(
        self, trained: Tensors, own: Tensors, classes: Classes, calibration: Tensors | None = None
    ) -> Deployed:
        """What an adapter is given of a client's model."""
        pool = self.setup.pool
        global_prompt, local_prompt = pool.prompt(trained, classes), pool.prompt(own, classes)
        assert global_prompt and local_prompt, "a trainer with no prompt is refused before training"
        clip = pool.trainer.clip
        template = clip_prompt(clip, classes.template, classes.names)
        optimisation = self.setup.optimisation
        kept = {name: tensor.to(clip.device) for name, tensor in (calibration or {}).items()}
        prompts = global_prompt, local_prompt, template
        return Deployed(clip, *prompts, self.lr, optimisation.batch_size, self.chunk, optimisation, calibration=kept)


class ScoringClient(Client):
    """A client that also holds validation images and test streams, and answers `validate` and `score`."""

    def __init__(self, name: str, data: ClientData, evaluator: Evaluator, folder: Path, in_memory: bool) -> None:
        super().__init__(name, data.train, data.classes, evaluator.setup, folder, in_memory)
        self._streams, self._val, self._evaluator = data.streams, data.val, evaluator

    def validate(self, message: Message) -> Message:
        if not self._val:
            return Message()
        state = self.trained(message.tensors)
        score = self._evaluator.score(Row(""), state, state, self.classes, self._val)
        del score["classes"]
        return Message(values=score)

    def cohort_size(self, verb: str, message: Message) -> int:
        hook = self._evaluator.hooks.get(message.values["adapter"]) if verb == "score" else None
        return self.setup.pool.cohort_size(self.classes) if hook and hook.pauses else super().cohort_size(verb, message)

    def kept_reply(self, verb: str, message: Message) -> Message | None:
        if verb == "score" and (file := self._scores_file(Row(**message.values))).exists():
            return Message(values=read_json(file)["streams"])
        return super().kept_reply(verb, message)

    def score(self, message: Message) -> Routine[Message]:
        """Score one row of the table. The scores are kept, so that a resumed run does not adapt again."""
        row = Row(**message.values)
        model = *self.states(row, message.tensors), self.classes
        scoring = partial(self._evaluator.scoring, row, *model, known={}, calibration=self._calibration(row, *model))
        scores = {}
        for name, examples in self._streams.items():
            if examples:
                scores[name] = yield from scoring(examples, self.name, name)
        by_class = {name: score.pop("classes") for name, score in scores.items()}  # which stay on the client
        write_json(self._scores_file(row), {"streams": scores, "classes": by_class})
        return Message(values=scores)

    def _calibration(self, row: Row, trained: Tensors, own: Tensors, classes: Classes) -> Tensors:
        """What the row's adapter keeps of the training images. It is stored for `predict`, which has none."""
        hook = self._evaluator.hooks.get(row.adapter)
        if not (hook and hook.calibrates):
            return {}
        deployed, features = self._evaluator.deployed(trained, own, classes), self.images[:].features
        calibration = hook.calibration(deployed, features, self.labels.clone(), self.setup.seed, self.name)
        write_tensors(self.folder / CALIBRATION.format(row.adapter), calibration)
        return calibration

    def _scores_file(self, row: Row) -> Path:
        return self.folder / SCORES.format(row.name)

    def states(self, row: Row, shared: Tensors) -> tuple[Tensors, Tensors]:
        """Its model after the last round, and the model that this row scores."""
        trained = self.trained(shared)
        return trained, self.personalised() if row.personalised else trained


def _typical(readings: Sequence[Readings]) -> Readings:
    """One set of readings for a stream that was cut into pieces: each number's mean, each word's commonest value."""
    names = dict.fromkeys(name for some in readings for name in some)
    found = {name: [one[name] for one in readings if name in one] for name in names}
    return {name: mode(of) if isinstance(of[0], str) else fmean(map(float, of)) for name, of in found.items()}


def score_held_out(
    evaluator: Evaluator, row: Row, server: FedAvg, clients: Sequence[ScoringClient], test: HeldOut
) -> Score:
    """Score a test set that belongs to no client. Only a simulation can, since this reads the clients' own state.

    If the clients' models differ, each is scored. Otherwise the global model is, with the mean of their buffers.
    """
    pool, place = evaluator.setup.pool, (test.dataset, test.column)
    if row.personalised or pool.models_differ(client.personal for client in clients):
        scores = {
            one.name: evaluator.score(
                row, *one.states(row, server.deploy(one.name)), test.classes, test.examples, *place
            )
            for one in clients
        }
        by_class = summed(pair for score in scores.values() for pair in score.pop("classes").items())
        accuracy = fmean(score["accuracy"] for score in scores.values())
        return {"accuracy": accuracy, "clients": scores, "classes": by_class}
    state = server.shared | mean_state(pool, [client.trained(server.shared) for client in clients])
    return evaluator.score(row, state, state, test.classes, test.examples, *place)


def mean_state(pool: TrainerPool, states: Sequence[Tensors]) -> Tensors:
    """The mean of the clients' personal tensors."""
    return {
        name: torch.stack([one[name].to(initial.device, torch.float64) for one in states]).mean(0).to(initial.dtype)
        for name, initial in pool.initial_personal.items()
    }
