"""The real server and sites in one process, with a stand-in for Flower, so that faults can be staged quickly."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import count

import pytest

from fed.remote import sites
from fed.remote.backend import RemoteBackend
from fed.remote.link import News
from fed.remote.settings import own_values, server_config
from fed.remote.site import Site
from fed.remote.transport import Patience
from fed.remote.wire import pack, unpack
from fed.runs.run import Runner
from fed.settings.values import pairs
from fed.utils.log import Log
from machines import SMALL, write_sites

SITES = "east", "north", "south"


class Network:
    has_keys = True
    registered = dict(enumerate(SITES))

    def __init__(self, folder, backbone, stack):
        self.folder, self.backbone, self._stack, self._ids = folder, backbone, stack, count()
        self.data = write_sites(folder / "data", SITES)
        self.sites, self.offline, self.asked, self.replies = {}, set(), [], []
        self.received = defaultdict(list)  # by site, the bytes of each reply
        self.tamper = lambda site, asked, reply: reply  # which may give bytes, or None for silence

    def start(self, name, afresh=False, fewest_images=None, trainers=(), **own):
        usual = {"OUTPUT_DIR": self.folder / name, "MODEL.BACKBONE.NAME": self.backbone}
        values = own_values(usual | own, str(self.data / name))
        self.sites[name] = Site(name, values, self.folder / name, Log(), self._stack, afresh, fewest_images, trainers)

    def run(self, *keys, trainer="PromptFL", deadline=60, quorum=0.5, classes=()):
        for name in set(SITES) - set(self.sites):
            self.start(name)
        chosen = {"TRAINER.NAME": trainer, "MODEL.BACKBONE.NAME": self.backbone, "OUTPUT_DIR": self.folder / "server"}
        cfg = server_config(chosen | pairs([*SMALL, "FED.ROUNDS", "3", *map(str, keys)]), "")
        return Runner(RemoteBackend(cfg, SITES, classes, Patience(deadline, quorum), self._connect), chosen).execute()

    def exchange(self, outgoing, seconds):
        sent, replies = {}, {}
        for node, content in outgoing.items():
            name, asked, message = SITES[node], unpack(content), str(next(self._ids))
            sent[message] = node
            self.asked.append(asked)
            self.received[name].append(self.sites[name].answer_packed(content))
            self.replies.append(unpack(self.received[name][-1]))
            if (reply := self.tamper(name, asked.values, self.replies[-1])) is not None:
                replies[message] = reply if isinstance(reply, bytes) else pack(reply)
        return News(sent, replies, {node for node, name in self.registered.items() if name not in self.offline})

    @contextmanager
    def _connect(self, folder, names, backbone, status):
        yield sites.Sites(self, names, status)


@pytest.fixture
def network(tmp_path, backbone, monkeypatch):
    monkeypatch.setattr(sites, "POLL_SECONDS", 0.001)
    monkeypatch.setattr("fed.remote.transport.GRACE_SECONDS", 0)
    with ExitStack() as stack:
        yield Network(tmp_path, backbone, stack)
