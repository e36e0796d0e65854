"""What a run needs of the place where its clients are: this process, or other machines."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.evaluation.federation import Federation
from fed.federation.loop import Round
from fed.federation.messages import Transport
from fed.runs.method import Method
from fed.runs.results import Measured, Results
from fed.settings.values import Values
from fed.utils.stopwatch import Stopwatch

Watch = Callable[[Round], Round]  # sees the record of a round, and returns it with whatever it adds


class Backend(Protocol):
    """The part of a run that depends on where the clients are.

    `Simulation` keeps all clients in this process, and `RemoteBackend` reaches them on other machines. `Runner` drives
    either one through the methods below.
    """

    cfg: CfgNode
    clip: Backbone
    backbone: str  # the name or path of `clip`
    title: str  # of the data, in tables and folder names
    datasets: Mapping[str, Any]  # by title: those that are in this process
    # These three are final once `joined` has been entered.
    federation: Federation
    methods: Sequence[Method]
    data_hashes: Values

    def resume(self, folder: Path) -> None:
        """Take over what an earlier attempt in this folder has settled about the clients."""

    def rescores(self, folder: Path) -> bool:
        """Whether `resume` will set this folder's scores aside, since they count images that are now left out."""

    def check_data(self, folder: Path) -> None:
        """Report what is amiss in the user's own data, on the terminal and in a file in this folder."""

    def joined(self, folder: Path) -> AbstractContextManager[dict[str, Any]]:
        """Bring the clients together for this block. It gives their part of the run's record."""

    def encode(self, stopwatch: Stopwatch) -> None:
        """Bring the images' features into the cache."""

    def training(self, method: Method, folder: Path) -> tuple[Transport, Watch]:
        """The clients that train this method, and what to do after each round."""

    def score(self, folder: Path, rounds: dict[str, list[Round]], stopwatch: Stopwatch) -> Measured:
        """Fine-tune and score every trained method. `rounds` is each method's history."""

    def facts(self, measured: Measured) -> Results:
        """What only the back end can tell of the results, such as each client's number of images."""
