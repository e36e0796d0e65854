"""A run at the server, which has the round loop and no image."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.clip.features import ImageFeatures
from fed.clip.weights import from_anywhere, openai_model
from fed.data.class_names import name_classes, spelling_aside
from fed.data.dataset import DatasetBase
from fed.evaluation.by_image import site_column
from fed.evaluation.federation import ClientData, Federation
from fed.federation.loop import Round
from fed.federation.messages import Backend, Message
from fed.federation.trainer import Classes
from fed.remote.replies import check_description, check_plain, check_scores, with_accuracy
from fed.remote.settings import for_sites
from fed.remote.sites import Sites
from fed.remote.transport import Clients, OnFlower, Patience, require
from fed.remote.wire import PROTOCOL
from fed.runs import folder as run_folder
from fed.runs.folder import EVENTS, LOG, RECORD, RESULTS
from fed.runs.method import Method, trainer_names
from fed.runs.results import Measured, Results, facts_of, scores_of
from fed.runs.run import backbone_of, check_rows, short, shown, with_seed
from fed.runs.tensorboard import tracking
from fed.runs.unused_keys import unread
from fed.settings.values import Values
from fed.utils.errors import UserError
from fed.utils.files import cache_root, read_json, write_json
from fed.utils.hashing import digest
from fed.utils.limits import check_classes
from fed.utils.log import Log
from fed.utils.text import a_few

log = logging.getLogger(__name__)

_TITLE = "sites"
_SCORES = "scores"  # a folder, with a file for each site that has finished

Connect = Callable[[Path, Sequence[str]], AbstractContextManager[Sites]]  # given the run folder and the sites' names


class _ServerMethod(Method):
    def connect(self, clients: Clients, run_folder: Path) -> None:
        self._folder, self._since = run_folder / self.name, time.monotonic()
        self._on_flower = OnFlower(clients, self.name, self._model.initial_shared)

    def outcome(self, client: str, history: list[Round]) -> Message:
        """What a site needs to finish its own run folder."""
        tensors = {f"{self.name}/{name}": tensor for name, tensor in self._server.deploy(client).items()}
        history = [
            {key: value for key, value in one.items() if key != "val_accuracy"} for one in history
        ]  # of others too
        return Message(tensors, {self.name: {"history": history, "state": self._on_flower.accepted[client]}})

    def _backend(self) -> Backend:
        return self._on_flower

    def _watched(self, record: Round) -> Round:
        record = super()._watched(record) | {"seconds": round(time.monotonic() - self._since, 2)}
        self._since = time.monotonic()
        log.info(
            f"{self.name}, round {record['round']} of {self.rounds}: {record['clients']} of "
            f"{len(self._on_flower.clients)} sites, {record['seconds']:.1f} s"
            + (f", {record['val_accuracy']:.2f}% on validation" if "val_accuracy" in record else "")
        )
        return record

    def _try_out(self) -> None:
        """The sites do that, on their images."""


class ServerRun:
    """The sites and the classes are settled before round one. A run that is resumed keeps its own."""

    def __init__(
        self, cfg: CfgNode, chosen: Values, sites: Sequence[str], classes: Sequence[str], patience: Patience
    ) -> None:
        self._cfg = cfg = with_seed(cfg)
        self._sites, self._listed, self._patience = list(sites), list(classes), patience
        self._backbone = cfg.MODEL.BACKBONE.NAME or DatasetBase.default_backbone
        self._clip = backbone_of(cfg, self._backbone)
        self._settings = run_folder.settings_of(cfg, Federation({}), self._clip.identity)
        self._folder = run_folder.locate(cfg.OUTPUT_DIR, _TITLE, cfg.TRAINER.NAME, self._settings)
        self._terms = {
            "protocol": PROTOCOL,
            "settings": for_sites(cfg),
            "backbone": from_anywhere(self._backbone),
            "backbone_identity": self._clip.identity,
        }
        self._assemble(self._listed or ["one", "another"])  # so that a mistake is met before any site is waited for
        self._notices = unread(cfg, chosen, self._methods)

    def run(self, connect: Connect) -> Results:
        folder, listener = self._folder, Log()
        with run_folder.locked(folder), listener.listening(), ExitStack() as stack:
            for notice in self._notices:
                log.warning(notice)
            record = self._stored_record()
            if record and (folder / RESULTS).exists() and not read_json(folder / RESULTS)["absent"]:
                return shown(folder)
            sites = stack.enter_context(connect(folder, self._sites))
            is_new, record = not record, record or self._agree(sites)
            self._assemble(record["class_lists"][0]["names"])
            terms = self._terms | {"run": record["run"], "classes": record["class_lists"][0]["names"]}
            clients = Clients(sites, record["clients"], terms, self._patience)
            self._prepare(clients, is_new)
            # Only now, so that until every site is ready the next attempt asks them all anew.
            about = {"methods": {method.name: method.node for method in self._methods}, **record}
            run_folder.begin(folder, self._cfg, self._settings, about)
            stack.enter_context(listener.writing(folder / LOG))
            write_json(folder / RESULTS, self._compute(clients))
            return shown(folder)

    def _stored_record(self) -> dict[str, Any]:
        record = read_json(self._folder / RECORD) if (self._folder / RECORD).is_file() else {}
        if record:
            if record.get("role") != "server":
                raise UserError(f"{self._folder} holds a run that is not a server's; set another OUTPUT_DIR")
            stored, classes = [about["site"] for about in record["clients"].values()], record["class_lists"][0]["names"]
            if self._listed and list(map(spelling_aside, self._listed)) != list(map(spelling_aside, classes)):
                raise UserError(f"{self._folder} holds a run with other classes; set another OUTPUT_DIR")
            if later := [site for site in self._sites if site not in stored]:
                log.warning(f"The run in {self._folder} began without {a_few(later)}, and goes on so.")
            self._sites = stored
            self._settings |= {key: record["settings"][key] for key in ("images", "test images")}
        run_folder.check_fit(self._folder, self._settings, (method.name for method in self._methods))
        return record

    def _agree(self, sites: Sites) -> dict[str, Any]:
        """Every site has to answer, however long that takes."""
        asking = Message(values={"verb": "describe", **self._terms})
        answers = sites.ask(dict.fromkeys(self._sites, asking), check_description, len(self._sites))
        require(answers, len(self._sites), "the start")
        described = {site: answers.usable[site].values for site in self._sites}
        names = self._classes({site: about["classes"] for site, about in described.items()})
        record = run_folder.about_clients(self._federation_of(names))
        for about in record["clients"].values():
            about["training_images"] = described[about["site"]]["examples"]
        self._settings |= dict.fromkeys(("images", "test images"), digest(record))
        backbone = {"backbone": short(self._backbone), "backbone_source": from_anywhere(self._backbone)}
        return {"role": "server", "run": secrets.token_hex(8), "dataset": _TITLE, **backbone, **record}

    def _classes(self, held: dict[str, list[str]]) -> list[str]:
        names = self._listed or name_classes(Counter(name for of_site in held.values() for name in of_site), {})[1]
        check_classes(len(names), "the list of classes")
        known = {spelling_aside(name): name for name in names}
        for site, own in held.items():
            if extra := [name for name in own if spelling_aside(name) not in known]:
                raise UserError(f"the site {site} has {a_few(extra)}, which --classes lacks; mend the one or the other")
            spelt = set(map(spelling_aside, own))
            if lacking := [name for spelling, name in known.items() if spelling not in spelt]:
                log.warning(f"The site {site} has no images of {a_few(lacking)}.")
        log.info(f"The sites agree on the backbone, and on {len(names)} classes: {a_few(names, 40)}")
        return names

    def _federation_of(self, names: Sequence[str]) -> Federation:
        template = self._cfg.DATASET.TEMPLATE or DatasetBase.template
        classes = Classes(tuple(name.replace("_", " ") for name in names), template)
        return Federation.numbering(
            [ClientData(_TITLE, classes, [], {site_column(one): []}, site=one) for one in self._sites]
        )

    def _assemble(self, names: Sequence[str]) -> None:
        cfg, self._federation = self._cfg, self._federation_of(names)
        making = self._clip, ImageFeatures(self._clip, cache_root()), self._federation
        self._methods = [_ServerMethod(cfg, name, *making) for name in trainer_names(cfg)]
        check_rows(self._methods)

    def _prepare(self, clients: Clients, is_new: bool) -> None:
        everyone = list(clients.records)
        if is_new or not all(method.is_trained(self._folder) for method in self._methods):
            log.info("The sites are encoding the images that their caches lack")
            needed = len(everyone) if is_new else self._patience.needed(len(everyone))
            clients.ask("prepare", dict.fromkeys(everyone, Message()), check_plain, needed, "the start", is_long=True)

    def _compute(self, clients: Clients) -> Results:
        measured, started = Measured(), time.monotonic()
        with tracking(self._folder / EVENTS) as tracker:
            for method in self._methods:
                method.connect(clients, self._folder)
                if method.trains:
                    measured.rounds[method.name] = method.train(tracker)
            results = self._results(clients, measured, self._finish(clients, measured))
            tracker.scores(results["methods"], self._cfg.TEST.SPLIT)
        return results | {"timings": {"all": round(time.monotonic() - started, 2)}}

    def _finish(self, clients: Clients, measured: Measured) -> dict[str, dict[str, Any]]:
        """Each site fine-tunes and scores by itself, in one exchange. Returns the counts by client and row."""
        files = {client: self._folder / _SCORES / f"{client}.json" for client in clients.records}
        messages = {}
        for client in (client for client, file in files.items() if not file.exists()):
            parts = [one.outcome(client, measured.rounds[one.name]) for one in self._methods if one.trains]
            tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
            messages[client] = Message(
                tensors, {"methods": {key: one.values[key] for one in parts for key in one.values}}
            )
        if messages:
            log.info("The sites are fine-tuning and scoring")
            rows = [row.name for method in self._methods for row in method.rows]
            needed = max(1, self._patience.needed(len(files)) - (len(files) - len(messages)))

            def keep(client: str, reply: Message) -> None:  # at once, since that site now ends
                write_json(files[client], {"rows": reply.values})

            clients.ask(
                "finish", messages, partial(check_scores, rows=rows), needed, "scoring", is_long=True, keep=keep
            )
        return {client: read_json(file)["rows"] for client, file in files.items() if file.exists()}

    def _results(self, clients: Clients, measured: Measured, counts: dict[str, dict[str, Any]]) -> Results:
        sites = {client: about["site"] for client, about in clients.records.items()}
        scored = {client: rows for client, rows in counts.items() if all(one["total"] for one in rows.values())}
        for row in (row.name for method in self._methods for row in method.rows):
            measured.held_out[row] = {}
            measured.clients[row] = {
                client: {site_column(sites[client]): with_accuracy(rows[row])} for client, rows in scored.items()
            }
        present = replace(self._federation, clients={client: self._federation.clients[client] for client in scored})
        facts = facts_of(self._cfg, self._federation, self._methods, {}, measured)
        if absent := [site for client, site in sites.items() if client not in counts]:
            facts["notes"].append(f"No scores came from {a_few(absent)}. Run the same command when it is back.")
        for method, history in measured.rounds.items():
            asked = max(1, round(self._cfg.FED.FRACTION * len(sites)))
            if short_rounds := [record["round"] for record in history if record["clients"] < asked]:
                facts["notes"].append(f"{method} went without some site in these rounds: {a_few(short_rounds)}.")
        return {
            **scores_of(self._cfg, present, self._methods, measured),
            **facts,
            "dataset": _TITLE,
            "backbone": short(self._backbone),
            "openai_model": openai_model(self._backbone),
            "official_split": False,
            "test_images": {_TITLE: sum(next(iter(rows.values()))["total"] for rows in scored.values())},
            "training_images": {client: about["training_images"] for client, about in clients.records.items()},
            "label_counts": {},
            "absent": absent,
            **vars(measured),
        }
