"""A site that has finished stays until its scores have left."""

from threading import Timer
from unittest.mock import Mock

import pytest

from fed.remote import node
from fed.remote.credentials import SiteKey
from fed.remote.processes import UNSENT, Flower
from fed.remote.status import Status

RUNNING = Mock(poll=lambda: None)


@pytest.fixture
def site(tmp_path):
    (tmp_path / UNSENT).touch()
    return node.Node(Flower(tmp_path, tmp_path / "log"), "unused", SiteKey("north"), Status())


def test_it_waits_until_the_reply_has_left(site, tmp_path, caplog):
    Timer(0.2, (tmp_path / UNSENT).unlink).start()
    site.await_last_reply(RUNNING)
    assert not (tmp_path / UNSENT).exists()
    assert not caplog.text


def test_it_warns_of_a_reply_that_never_left(site, monkeypatch, caplog):
    monkeypatch.setattr(node, "_LAST_REPLY_SECONDS", 0)
    site.await_last_reply(RUNNING)
    assert "may not have reached the server" in caplog.text
