"""The one evaluator. It runs on the client, and only counts and readings leave it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from fed._storage import Tensors, read_json, write_json
from fed.data._streams import Example
from fed.evaluation._protocols import Streams
from fed.federation._client import Client, Common
from fed.federation._messages import Message
from fed.federation._trainer import Classes
from fed.testtime._adapter import Deployed, Stream
from fed.testtime._hook import Hook, clip_prompt

Scores = dict[str, dict[str, Any]]  # for each stream: correct, total, accuracy and an adapter's readings


@dataclass(frozen=True)
class Testing:
    """What all clients of one method have alike at test time."""

    hooks: Mapping[str, Hook]  # by adapter name
    views: int
    lr: float


class TestedClient(Client):
    def __init__(
        self,
        name: str,
        train: Sequence[Example],
        classes: Classes,
        common: Common,
        folder: Path,
        streams: Streams,
        testing: Testing,
    ) -> None:
        super().__init__(name, train, classes, common, folder)
        self._streams, self._testing = streams, testing

    def score(self, message: Message) -> Message:
        """Score one row of the table. The scores are kept, so that a resumed run does not adapt again."""
        asked = message.values
        file = self.folder / f"scores-{asked['row']}.json"
        if not file.exists():
            trained = message.tensors | self.personal
            own = self.personalised() if asked["personalised"] else trained
            scores = {name: self._score(name, trained, own, asked["adapter"]) for name in self._streams}
            write_json(file, {"streams": scores})
        return Message(values=read_json(file)["streams"])

    def _score(self, name: str, trained: Tensors, own: Tensors, adapter: str) -> dict[str, Any]:
        common, examples = self.common, self._streams[name]
        stream = Stream([example.picture for example in examples], common.features, common.seed, self._testing.views)
        if not adapter:
            return count_correct(common.model.logits(own, self.classes, stream.features), examples)
        hook = self._testing.hooks[adapter]
        probabilities, readings = hook.run(self._deployed(trained, own), stream, common.seed, self.name, name)
        return readings | count_correct(probabilities, examples)

    def _deployed(self, trained: Tensors, own: Tensors) -> Deployed:
        model, classes = self.common.model, self.classes
        global_prompt, local_prompt = model.prompt(trained, classes), model.prompt(own, classes)
        assert global_prompt and local_prompt, "a trainer with no prompt is refused before training"
        clip = model.trainer.clip
        template = clip_prompt(clip, classes.template, classes.names)
        return Deployed(
            clip, global_prompt, local_prompt, template, self._testing.lr, self.common.optimisation.batch_size
        )


def count_correct(scores: Tensor, examples: Sequence[Example]) -> dict[str, Any]:
    predicted = scores.argmax(1).tolist()
    correct = sum(label == example.label for label, example in zip(predicted, examples, strict=True))
    return {"correct": correct, "total": len(examples), "accuracy": 100 * correct / len(examples)}


def mean_over_clients(clients: Mapping[str, Scores]) -> dict[str, float]:
    """Each stream's unweighted mean accuracy, and with several streams the mean of those."""
    streams = next(iter(clients.values()))
    means = {stream: fmean(scores[stream]["accuracy"] for scores in clients.values()) for stream in streams}
    return means | {"avg": fmean(means.values())} if len(means) > 1 else means
