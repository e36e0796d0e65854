"""The tests that every server rule must pass."""

from pathlib import Path

import pytest

from fed import SERVER_REGISTRY, Server
from fed.federation.checks import overrides
from fed.federation.coordinator import Coordinator
from fed.testing.contract import Contract, Train
from fed.testing.tiny import assert_same_run
from fed.testing.trainers import SETTINGS


class ServerContract(Contract):
    """Tests that a server rule works in the round loop. To run these tests, import `fed.testing.TestContract`."""

    def test_all_that_it_remembers_is_in_the_checkpoint(
        self, train: Train, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, rule: str
    ) -> None:
        keys, start = [*SETTINGS, "FED.SERVER", rule], Coordinator.start
        train("unbroken", *keys)

        def stop_before_the_last_round(server: Coordinator, number: int) -> None:
            if number == 3:
                raise KeyboardInterrupt
            start(server, number)

        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(Coordinator, "start", stop_before_the_last_round)
            train("broken", *keys)
        train("broken", *keys)
        assert_same_run(tmp_path / "unbroken", tmp_path / "broken")

    def test_it_works_on_clipped_updates_or_is_refused_by_name(
        self, train: Train, capsys: pytest.CaptureFixture[str], rule: str
    ) -> None:
        keys = [*SETTINGS, "FED.SERVER", rule, "FED.DP_CLIP", 0.1]
        if any(overrides(SERVER_REGISTRY.get(rule), Server, hook) for hook in ("receive", "aggregate")):
            with pytest.raises(SystemExit):
                train("run", *keys)
            assert f"{rule} reads each client's upload" in capsys.readouterr().err
        else:
            assert any("clipped to 0.1" in note for note in train("run", *keys)["notes"])
