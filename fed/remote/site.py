"""A site: checks the server's requests against its own data and backbone, and answers them."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.data.class_names import numbering
from fed.data.loading import load_dataset, load_datasets
from fed.federation.messages import Message
from fed.remote.floor import check_changes, disclosed, floor_of, mention_small_classes
from fed.remote.ledger import Ledger
from fed.remote.requests import checked_request
from fed.remote.settings import is_published, own_config, site_config
from fed.remote.site_run import LostStateError, SiteRun, site_federation
from fed.remote.starting import check_earlier_folder, start_as_told
from fed.remote.status import Status
from fed.remote.wire import PROTOCOL, check_values, pack, unpack
from fed.runs.identity import with_precision
from fed.runs.layout import stored_record
from fed.runs.lineup import trainer_names
from fed.runs.local_clients import LocalClients
from fed.runs.parts import backbone_of
from fed.runs.simulation import Simulation
from fed.settings.registry import TRAINER_REGISTRY
from fed.settings.values import Values, changed
from fed.utils.errors import UserError, explaining
from fed.utils.log import Log
from fed.utils.text import a_few, printable

log = logging.getLogger(__name__)

_TELL = "check that both have the same release and --import, or tell the server's operator"


class Site:
    """Answers the server's messages at one site. CLIP and the image features stay loaded between messages.

    Args:
        own: the config values that this site sets for itself.
        folder: its run folder.
        stack: keeps the run folder open until the site exits.
        afresh: whether to continue without the site's personal state if that has been lost.
        fewest_images: a class of which it has fewer training images stays out of its sums. None is the default.
        trainers: if any, the only ones that it trains. Zero-shot CLIP, which uploads no model, is always allowed.
    """

    def __init__(
        self,
        name: str,
        own: Values,
        folder: Path,
        messages: Log,
        stack: ExitStack,
        afresh: bool = False,
        fewest_images: int | None = None,
        trainers: Collection[str] = (),
    ) -> None:
        self._trainers = [TRAINER_REGISTRY.require(trainer).__name__ for trainer in trainers]
        self._name, self._own, self._folder, self._messages, self._afresh = name, own, folder, messages, afresh
        self._ledger = Ledger(folder)
        self._ledger.check_file()
        self._of_run = stack.enter_context(ExitStack())
        cfg = own_config(
            {"DATASET.SPLIT_FROM": str(folder) if stored_record(folder) else own.get("MODEL.INIT_WEIGHTS", "")} | own
        )
        ((self._title, self._dataset),) = load_datasets(cfg, cfg.DATASET.NAME, load_dataset).items()
        if not (self._dataset.train_x and self._dataset.test):
            raise UserError(f"{self._title} needs images both to train on and to test on; add some")
        # An update keeps a floor that was raised for the earlier run, and never one that was lowered.
        earlier = stored_record(Path(cfg.MODEL.INIT_WEIGHTS).expanduser()) if cfg.MODEL.INIT_WEIGHTS else {}
        self._own_floor = fewest_images or earlier.get("fewest_images", 0)
        self._fewest = fewest_images or max(floor_of(self._dataset), self._own_floor)
        items = self._dataset.train_x + self._dataset.val + self._dataset.test
        self.classes = sorted({item.classname for item in items})
        with explaining(f"the classes of {self._title} cannot be sent", "give shorter ones in DATASET.CLASS_NAMES"):
            check_values(self.classes)
        self._clip: tuple[object, Backbone] | None = None
        self._run: SiteRun | None = None
        self.ending: UserError | None = None  # set when an error means that the site must exit
        self.is_finished, self.status = False, Status()

    def answer_packed(self, content: bytes) -> bytes:
        """`answer`, from and to the bytes that Flower carries. All that a site sends passes here, and is recorded."""
        try:
            with self._checking_message():
                message = unpack(content)
        except UserError as error:
            self.ending, message, reply = error, Message(), Message(values={"refused": self._refusal})
        else:
            reply = self.answer(message)
        packed = pack(reply)
        self._ledger.add(message.values, reply.tensors, reply.values, packed)
        return packed

    def answer(self, message: Message) -> Message:
        """The reply to one message. It holds only what docs/privacy.md lists, and never an error's text."""
        self._refusal = "failed"
        try:
            return self._answer(message)
        except LostStateError as error:
            self.ending = error
            return Message(values={"refused": "state"})
        except UserError as error:
            if self._refusal == "failed" and message.values["verb"] == "fit" and self._run:
                log.warning(f"Left out of this round: {error}")
            else:
                self.ending = error
            return Message(values={"refused": self._refusal})

    def _answer(self, message: Message) -> Message:
        if message.values.get("verb") == "name":
            return Message(values={"site": self._name})
        with self._refusing("release"):
            if message.values.get("protocol") != PROTOCOL:
                raise UserError("the server has another release of fedprompt; install the same one")
        with self._checking_message():
            message = checked_request(message)
        asked = message.values
        if asked["verb"] in ("describe", "prepare"):
            self.status.note_request(asked, {})
        if asked["verb"] == "describe":
            told = disclosed(self._agree(asked)[0], self._dataset, self._fewest)
            log.info("Joined. The run starts when every site has joined")
            return Message(values=asdict(told))
        run = self._run_for(asked)
        if asked["verb"] == "prepare":
            self.status.note(step="ready, and waiting for the server")
            return Message()
        with self._checking_message():
            run.check(message)
        self.status.note_request(asked, run.rounds)
        if asked["verb"] == "finish":
            reply, self.is_finished = run.finish(message), True
            return reply
        answers = {"fit": run.fit, "validate": run.validate, "sum_classes": run.sum_classes, "measure": run.measure}
        return answers[asked["verb"]](message)

    def _agree(self, terms: Mapping[str, Any]) -> tuple[CfgNode, Backbone]:
        """The config and the backbone for the server's `terms`. Raises UserError if this site cannot match them."""
        with self._refusing("settings"), explaining("this site refuses the server's settings", _TELL):
            cfg = site_config(self._own, terms["settings"])
        with self._refusing("trainer"):
            if self._trainers and (others := sorted({*trainer_names(cfg)} - {*self._trainers, "ZeroshotCLIP"})):
                raise UserError(f"the server would train {a_few(others)}; if you agree, add that to --trainer")
        cfg = with_precision(cfg, self._folder, *map(Path, filter(None, [cfg.MODEL.INIT_WEIGHTS])))
        name = cfg.MODEL.BACKBONE.NAME or terms["backbone"]
        cure = f"pass --backbone with a copy of its {printable(terms['backbone'])}"
        with self._refusing("backbone"):
            if not (cfg.MODEL.BACKBONE.NAME or is_published(name)):
                raise UserError(f"the server's backbone is not one that open_clip lists; if you trust it, {cure}")
            if not self._clip or self._clip[0] != (name, cfg.MODEL.PRECISION):
                self._clip = (name, cfg.MODEL.PRECISION), backbone_of(cfg, name)
            if self._clip[1].identity != terms["backbone_identity"]:
                raise UserError(f"{name} is not the server's backbone; {cure}")
        return changed(cfg, {"MODEL.BACKBONE.NAME": name}), self._clip[1]

    def _run_for(self, terms: Mapping[str, Any]) -> SiteRun:
        if not self._run or self._run.terms["run"] != terms["run"]:
            cfg, clip = self._agree(terms)
            with self._refusing("update"):
                check_earlier_folder(self._own, terms["updates"])
                check_changes(cfg, self._dataset, self._fewest)
            told = disclosed(cfg, self._dataset, self._fewest)
            mention_small_classes(cfg, self._dataset, self._fewest)
            with self._refusing("classes"):
                number_of = numbering(terms["classes"])
                if extra := [name for name in told.classes if number_of(name) is None]:
                    raise UserError(f"the run began without {a_few(extra)}; give the images that this site had then")
            if told.examples != terms["examples"]:
                with self._refusing("folder"):
                    raise UserError(
                        f"this site joined with {terms['examples']} training images; give it those again, and the "
                        "same --fewest-images"
                    )
            self._run = None
            self._of_run.close()
            federation = site_federation(cfg, self._title, self._dataset, self._name, terms)
            make_clients = partial(LocalClients.of_trainer, fewest_summed=self._fewest)
            backend = Simulation(
                cfg, cfg.MODEL.BACKBONE.NAME, clip, {self._title: self._dataset}, federation, make_clients
            )
            with self._refusing("update"):
                start_as_told(backend, terms)
            run = SiteRun(backend, terms, self._folder, self._messages, self._afresh)
            with self._refusing("folder"):
                self._of_run.enter_context(run.opened(self._own_floor))
            self._run = run
        return self._run

    @contextmanager
    def _checking_message(self) -> Iterator[None]:
        with self._refusing("message"), explaining("this site refuses the server's message", _TELL):
            yield

    @contextmanager
    def _refusing(self, word: str) -> Iterator[None]:
        """If this block fails, the server is sent `word`, a key of `REFUSALS`, as the reason."""
        self._refusal = word
        yield
        self._refusal = "failed"
