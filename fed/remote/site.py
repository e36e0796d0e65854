"""A run at a site: one client, its own run folder, and the answers to the server."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.data.class_names import spelling_aside
from fed.data.dataset import DatasetBase
from fed.data.loading import load_dataset, load_datasets
from fed.data.streams import Example
from fed.evaluation.by_image import site_column
from fed.evaluation.federation import ClientData, Federation, read_examples, val_is_test
from fed.federation.loop import Round, write_checkpoint
from fed.federation.messages import Message
from fed.federation.state import state_file
from fed.federation.trainer import Classes
from fed.remote.replies import counts_of
from fed.remote.settings import site_config
from fed.remote.wire import PROTOCOL
from fed.runs import folder as run_folder
from fed.runs.folder import CONFIG, LOG, RECORD, RESULTS
from fed.runs.method import CHECKPOINT, Method, check_adapters, trainer_names
from fed.runs.run import Experiment, backbone_of
from fed.settings.values import Values, changed
from fed.utils.errors import UserError
from fed.utils.files import read_json
from fed.utils.log import Log
from fed.utils.seeding import generator
from fed.utils.tensor_files import Tensors, under
from fed.utils.text import a_few

log = logging.getLogger(__name__)


class _LostState(UserError):
    pass


class _SiteMethod(Method):
    _state: int | None = None  # the round that the client's state is from

    def answer(self, verb: str, message: Message, state: int, run_folder: Path) -> Message:
        (client,) = self._federation.clients

        def call(verb: str, message: Message) -> Message:
            return self._backend().call(verb, {client: message})[client]

        held, self._state = self._state, None  # in case this fails half-way
        if held != state:
            self.attach(run_folder)
            call("restore", Message(values={"round": state}))
        reply = call(verb, message)
        self._state = call("save", Message()).values["round"] if verb == "fit" else state
        return reply

    def receive(self, deployed: Tensors, history: list[Round], state: int, run_folder: Path) -> None:
        """The end of training, as if the round loop had run here."""
        self._server.shared, self._state = deployed, None
        clients = dict.fromkeys(self._federation.clients, state)
        write_checkpoint(run_folder / self.name / CHECKPOINT, self._server, history, clients)


class _SiteRun(Experiment):
    def __init__(self, cfg: CfgNode, site: "Site", clip: Backbone, terms: Mapping[str, Any]) -> None:
        self._site, self._clip, self._terms = site, clip, terms
        super().__init__(cfg, {}, lambda _: site.dataset, make_method=_SiteMethod, listener=site.listener)
        self.folder = site.folder
        self.methods = {method.name: method for method in self._methods if isinstance(method, _SiteMethod)}

    def open(self, stack: ExitStack) -> None:
        if len(self._site.dataset.train_x) != self._terms["examples"]:
            raise UserError(f"this site joined with {self._terms['examples']} training images; give it those again")
        if (self.folder / RECORD).is_file() and (record := read_json(self.folder / RECORD)).get("run") != self._terms[
            "run"
        ]:
            if record.get("role") != "site" or any(
                (self.folder / name).exists() for name in (RESULTS, *record["methods"])
            ):
                raise UserError(f"{self.folder} holds another run than the server's; pass another --output-dir")
            for name in (LOG, CONFIG, RECORD):  # of a run that never reached round one
                (self.folder / name).unlink(missing_ok=True)
        settings = run_folder.settings_of(self.cfg, self._federation, self._clip.identity)
        run_folder.check_fit(self.folder, settings, self.methods)
        run_folder.begin(self.folder, self.cfg, settings, {"role": "site", "run": self._terms["run"], **self._about()})
        stack.enter_context(self._log.writing(self.folder / LOG))
        self._announce()
        self._encode()

    def state_of(self, method: str, asked: int) -> int:
        """The round of the state to go on from."""
        if not asked or state_file(self.folder / method / "clients" / self._terms["client"], asked).is_file():
            return asked
        if not self._site.may_start_afresh:
            raise _LostState(
                f"{self.folder.resolve()} lacks this site's state from round {asked}; pass the --output-dir that it "
                "had before, or --afresh if that is lost"
            )
        log.warning(f"{method} goes on without this site's personal tensors and optimiser state from round {asked}.")
        return 0

    def finish(self, message: Message) -> Message:
        for name, ending in message.values["methods"].items():
            state = self.state_of(name, ending["state"])
            self.methods[name].receive(under(f"{name}/", message.tensors), ending["history"], state, self.folder)
        by_row = self._results()["clients"]
        return Message(values={row: counts_of(*of[self._terms["client"]].values()) for row, of in by_row.items()})

    def _load_backbone(self, name: str) -> Backbone:
        return self._clip

    def _deal(self, datasets: Mapping[str, Any], targets: Mapping[str, Any]) -> Federation:
        """The client that a simulation would make of this site, with the run's labels in place of its own."""
        ((title, dataset),), cfg, site = datasets.items(), self.cfg, self._site.name
        labels = {spelling_aside(name): label for label, name in enumerate(self._terms["classes"])}

        def read(items: Sequence[Any]) -> list[Example]:
            return read_examples(replace(item, label=labels[spelling_aside(item.classname)]) for item in items)

        classes = Classes(tuple(self._terms["classes"]), cfg.DATASET.TEMPLATE or DatasetBase.template)
        val = [] if val_is_test(dataset) else read(dataset.val)
        if not (scored := val if cfg.TEST.SPLIT == "val" else read(dataset.test)):
            raise UserError(f"{title} has no {cfg.TEST.SPLIT} images; add some")
        stream = [scored[at] for at in generator(cfg.SEED, "partition", site).permutation(len(scored))]
        client = ClientData(title, classes, read(dataset.train_x), {site_column(site): stream}, val, site)
        return Federation({self._terms["client"]: client})


class Site:
    """It keeps CLIP and the features loaded from one message to the next. `stack` lasts as long as it does."""

    def __init__(
        self, name: str, own: Values, folder: Path, listener: Log, stack: ExitStack, afresh: bool = False
    ) -> None:
        self.may_start_afresh = afresh
        self.name, self.folder, self.listener, self._own = name, folder, listener, own
        self._of_run = stack.enter_context(ExitStack())
        cfg = site_config(own, {})
        ((title, self.dataset),) = load_datasets(cfg, cfg.DATASET.NAME, load_dataset).items()
        if not (self.dataset.train_x and self.dataset.test):
            raise UserError(f"{title} needs images both to train on and to test on; add some")
        items = self.dataset.train_x + self.dataset.val + self.dataset.test
        self._classes = sorted({item.classname for item in items})
        self._clip: tuple[object, Backbone] | None = None
        self._run: _SiteRun | None = None
        self.ending: UserError | None = None  # which the site cannot get over by itself
        self.is_finished = False

    def answer(self, message: Message) -> Message:
        """Every reply is made here or in `finish`, of what docs/several-machines.md lists and nothing else."""
        self._refusal = "failed"
        try:
            return self._answer(message)
        except _LostState as error:
            self.ending = error
            return Message(values={"refused": "state"})
        except UserError as error:
            if self._refusal == "failed" and message.values["verb"] == "fit" and self._run:
                log.warning(f"Left out of this round: {error}")
            else:
                self.ending = error
            return Message(values={"refused": self._refusal})

    def _answer(self, message: Message) -> Message:
        asked = message.values
        if asked["verb"] == "name":
            return Message(values={"site": self.name})
        with self._refusing("release"):
            if asked["protocol"] != PROTOCOL:
                raise UserError("the server has another release of fedprompt; install the same one")
        if asked["verb"] == "describe":
            self._agree(asked)
            log.info("Joined. The run starts when every site has")
            return Message(values={"classes": self._classes, "examples": len(self.dataset.train_x)})
        run = self._run_for(asked)
        if asked["verb"] == "prepare":
            return Message()
        if asked["verb"] == "finish":
            reply, self.is_finished = run.finish(message), True
            return reply
        method, orders = run.methods[asked["method"]], asked["orders"]
        state = run.state_of(method.name, asked["state"])
        if asked["verb"] == "validate":
            score = method.answer("validate", Message(message.tensors), state, self.folder).values
            return Message(values={"val": counts_of(score)})
        upload = method.answer("fit", Message(message.tensors, orders), state, self.folder)
        log.info(f"{method.name}, round {orders['round']} of {method.rounds}: loss {upload.values['loss']:.4f}")
        return Message(upload.tensors)

    def _agree(self, terms: Mapping[str, Any]) -> tuple[CfgNode, Backbone]:
        with self._refusing("settings"):
            cfg = site_config(self._own, terms["settings"])
            trainer_names(cfg)
            check_adapters(cfg)
        name = cfg.MODEL.BACKBONE.NAME or terms["backbone"]
        with self._refusing("backbone"):
            if not cfg.MODEL.BACKBONE.NAME and Path(name).is_absolute() and not Path(name).exists():
                raise UserError(f"the server's backbone is its own {name}; pass --backbone with a copy of that")
            if not self._clip or self._clip[0] != (name, cfg.MODEL.PRECISION):
                self._clip = (name, cfg.MODEL.PRECISION), backbone_of(cfg, name)
            if self._clip[1].identity != terms["backbone_identity"]:
                raise UserError(
                    f"{name} is not the server's backbone; pass --backbone with a copy of its {terms['backbone']}"
                )
        return changed(cfg, {"MODEL.BACKBONE.NAME": name}), self._clip[1]

    def _run_for(self, terms: Mapping[str, Any]) -> _SiteRun:
        if not self._run or self._run._terms["run"] != terms["run"]:
            cfg, clip = self._agree(terms)
            with self._refusing("classes"):
                known = set(map(spelling_aside, terms["classes"]))
                if extra := [name for name in self._classes if spelling_aside(name) not in known]:
                    raise UserError(f"the run began without {a_few(extra)}; give the images that this site had then")
            self._run, run = None, _SiteRun(cfg, self, clip, terms)
            self._of_run.close()
            with self._refusing("folder"):
                run.open(self._of_run)
            self._run = run
        return self._run

    @contextmanager
    def _refusing(self, word: str) -> Iterator[None]:
        """What the server is told if this block fails."""
        self._refusal = word
        yield
        self._refusal = "failed"
