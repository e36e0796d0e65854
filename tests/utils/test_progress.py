import logging
import time

from fed.utils import progress


def test_a_log_gets_a_line_now_and_then_with_the_true_count(monkeypatch, caplog):
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.25)
    with caplog.at_level(logging.INFO, progress.log.name):
        for done, _ in enumerate(progress.progress("Training", "round", range(8))):
            said = len(caplog.messages)
            assert not said or int(caplog.messages[-1].split()[2]) <= done
            time.sleep(0.11)
    assert len(caplog.messages) >= 2
    assert all(" of 8, " in line for line in caplog.messages)
