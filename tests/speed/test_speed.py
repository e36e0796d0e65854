"""`fedprompt bench` on the tiny backbone: the ways that it compares agree. Nothing here asserts a speed."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fed.cli.main import main
from fed.speed import measure, scaling
from fed.speed import stages as stages_module


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    for name, value in (("TURNS", 1), ("SECONDS_IN_A_TURN", 0), ("MATRICES", [(64, 64, 64)])):
        monkeypatch.setattr(measure, name, value)
    monkeypatch.setattr(stages_module, "CLIENTS", 2)


@pytest.fixture
def bench(backbone, capsys):
    def run(*arguments):
        main(["bench", *map(str, arguments), "--backbone", str(backbone)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


def test_each_stage_compares_ways_that_agree(bench):
    stages = bench("--json")
    assert list(stages) == ["text", "round", "step", "adapt", "readapt"]
    for figures in stages.values():
        differences = [one for name, one in figures.items() if name.startswith("max_")]
        assert 0 < max(differences) < 1e-3  # 0 would mean that both took the same path
        assert 0 < figures["gflop_ours"] < figures["gflop_plain"] / 5
        assert 0 < figures["peak_gb_ours"] < figures["peak_gb_plain"]
    assert stages["readapt"]["gflop_ours"] < stages["adapt"]["gflop_ours"]
    for figures in (stages["text"], stages["step"]):
        assert figures["max_relative_gradient_diff"] < 1e-4
    assert {"max_feature_diff", "speedup_truncated"} <= set(stages["text"])
    assert "max_loss_diff" in stages["step"]


def test_the_trace_counts_what_was_done_by_hand(clip):
    def work():
        for _ in range(3):
            torch.ones(100, 200) @ torch.ones(200, 300)
        return {}

    figures = measure.compare(clip, work, work)
    assert figures["gflop_plain"] == 3 * 2 * 100 * 200 * 300 / 1e9
    assert figures["peak_gb_plain"] * 1e9 == pytest.approx(4 * (100 * 200 + 200 * 300 + 100 * 300), rel=0.01)


@pytest.mark.parametrize("trainer", ["FedMaPLe", "FedOTP"])
def test_the_step_of_a_trainer_that_reads_pixels_or_patches(bench, trainer):
    assert 0 < bench("step", "--trainer", trainer, "--json")["max_relative_gradient_diff"] < 1e-2


def test_the_table_has_a_line_for_each_stage(bench, monkeypatch):
    monkeypatch.setattr(
        stages_module, "compare", lambda *_, **__: {"max_loss_diff": 2e-7, "seconds_ours": 0.5, "seconds_plain": 9.0}
    )
    assert [line.split()[:3] for line in bench().splitlines()[2:4]] == [["text", "0.5", "9"], ["round", "0.5", "9"]]


def test_precision_predicts_on_the_folder_given(bench, images):
    figures = bench("precision", "--images", images, "--json")
    assert (figures["precision"], figures["classes"], figures["images"]) == ("bf16", 6, 36)
    assert figures["share_of_predictions_changed"] < 0.5


def test_scaling_does_ten_times_the_work(bench, monkeypatch):
    monkeypatch.setattr(scaling, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    sizes = []
    monkeypatch.setattr(
        scaling,
        "first_round",
        lambda model, _, data, __: sizes.append((len(model.trainer.classnames), len(data), len(data[0]))),
    )
    bench("scaling", "--json")
    assert sizes == [(100, 1, 32), (1000, 1, 32), (20, 20, 32), (20, 200, 32), (20, 20, 32), (20, 20, 320)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["text", "--trainer", "CoOp"], "takes no --trainer"),
        (["step", "--trainer", "ZeroshotCLIP"], "nothing to train"),
        (["--trainer", "FedCSA"], "FedCSAP"),
        (["round", "--images", "x"], "only `bench precision`"),
        (["precision", "--precision", "fp32"], "bf16 or fp16"),
        (["precision", "--images", "nowhere"], "there is no folder nowhere"),
    ],
)
def test_bad_arguments_are_named(bench, refusal, arguments, cause):
    assert cause in refusal(bench, *arguments)
