import json

import pytest

from fed.cli.main import main
from fed.settings.yaml_files import read_yaml, shipped

RATES = "TRAINER.PROMPTFL.LR", "FED.FINETUNE_LR", "TTA.COTE.HIGH_LR", "TTA.COTE.LOW_LR", "TTA.PL.LR"
AS_FIRST_RELEASED = [word for key in RATES for word in (key, "-1")]


@pytest.fixture
def command(images, backbone, tmp_path, warm_cache):
    """Runs with the preset's rates, and gives the folders that hold results."""

    def run(output, *extra):
        places = ["--dataset", images, "--backbone", backbone, "--output-dir", tmp_path / "out" / output]
        keys = "--trainer PromptFL --seed 1 FED.NUM_CLIENTS 2 FED.ROUNDS 2 FED.FINETUNE_EPOCHS 1 TTA.METHODS PL"
        main(["train", *map(str, [*places, *keys.split(), *extra])])
        return {file.parent for file in tmp_path.rglob("results.json")}

    return run


def first_release_began(command, output):
    """Its folder, stopped before fine-tuning, and the results that it would have had."""
    (folder,) = command(output, *AS_FIRST_RELEASED)
    results, record = (json.loads((folder / name).read_text()) for name in ("results.json", "run.json"))
    del record["presets"]
    (folder / "run.json").write_text(json.dumps(record))
    for file in (folder / "results.json", *folder.rglob("scores-*"), *folder.rglob("personalised*")):
        file.unlink()
    return folder, results


@pytest.mark.parametrize("output", ["run", "{settings}/seed{seed}"])
def test_the_same_command_resumes_it_with_its_own_rates(command, output, capsys):
    folder, expected = first_release_began(command, output)
    assert command(output) == {folder}
    assert "holds a run of the first release" in capsys.readouterr().out
    found = json.loads((folder / "results.json").read_text())
    assert (found["clients"], found["rounds"]) == (expected["clients"], expected["rounds"])
    assert found["rounds"]["PromptFL"][0]["lr"] == 0.002


def test_another_command_is_still_refused(command, refusal, tmp_path):
    first_release_began(command, "run")
    assert "FED.FINETUNE_LR is -1.0 there and 0.1 here" in refusal(command, "run", "FED.FINETUNE_LR", 0.1)
    (own := tmp_path / "own.yaml").write_bytes(shipped("trainers", "PromptFL")["vit_b16"].read_bytes())
    assert "other settings" in refusal(command, "run", "--preset", own)


def test_a_run_of_this_release_with_those_rates_is_not_taken_for_it(command):
    earlier = command("{settings}", *AS_FIRST_RELEASED)
    (folder,) = command("{settings}") - earlier
    assert read_yaml(folder / "config.yaml")["TRAINER.PROMPTFL.LR"] == 0.02
