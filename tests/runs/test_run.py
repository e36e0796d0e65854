"""Whole runs, through the command line."""

import json
import logging
import shutil
import signal
import sys
import time
from pathlib import Path

import filelock
import open_clip
import pytest
import torch
from forking import start
from PIL import Image

import support
from fed import ADAPTER_REGISTRY, TRAINER_REGISTRY, Adapter, Trainer
from fed.cli.main import main
from fed.federation.client import Client
from fed.utils.tensor_files import read_tensors
from support import CLASSES, assert_same_run, stored_tensors


def test_a_run_prints_its_table_and_writes_its_folder(train, tmp_path, capsys):
    results = train("run", trainer="COTE")
    assert (results["format"], results["seed"], results["protocol"]) == (1, 1, "BRFL")
    assert list(results["methods"]) == ["ZeroshotCLIP", "PromptFL", "PromptFL+FT", "COTE"]
    printed = capsys.readouterr()
    for method, scores in results["methods"].items():
        assert list(scores) == ["ori", "corr", "ooc", "mix", "avg"]
        assert [method, *(f"{score:.2f}" for score in scores.values())] in map(str.split, printed.out.splitlines())
    assert "4 views" in printed.out
    for streams in results["clients"]["COTE"].values():
        assert all({"psi", "route", "high_share", "correct", "total"} <= set(one) for one in streams.values())
    assert results["clients"]["COTE"]["0"]["mix"]["high_share"] < 1
    assert results["bytes_uploaded"] == {"PromptFL": 3 * 3 * 16 * 16 * 4}

    log = (tmp_path / "run/log.txt").read_text()
    assert "\nFinish training\n" in log
    assert f"* promptfl_ft_ori: {results['methods']['PromptFL+FT']['ori']:.2f}%" in log
    assert log.endswith(f"* accuracy: {results['methods']['COTE']['avg']:.2f}%\n")
    assert not printed.err
    assert "%|" not in log + printed.out


def test_the_table_is_printed_though_a_host_has_silenced_logging(train, capsys, monkeypatch):
    monkeypatch.setattr(logging.root.manager, "disable", logging.WARNING)
    train("run", "FED.FINETUNE_EPOCHS", 1)
    assert "PromptFL+FT" in capsys.readouterr().out
    assert logging.root.manager.disable == logging.WARNING


def test_zero_shot_counts_equal_open_clips(backbone, tmp_path):
    support.write_images(tmp_path / "data/train", each=2)
    files = sorted(support.write_images(tmp_path / "data/test", seed=1).rglob("*.png"))
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{backbone}")
    texts = support.tokenizer()([f"art of a {name.replace('_', ' ')}" for name in CLASSES])
    logits, _ = model.eval().get_logits(torch.stack([preprocess(Image.open(file)) for file in files]), texts)
    correct = sum(CLASSES[label] == file.parent.name for label, file in zip(logits.argmax(1), files, strict=True))
    keys = ["PROTOCOL", "official", "DATASET.TEMPLATE", "art of a {}"]
    results = support.train(tmp_path / "data", backbone, tmp_path / "run", *keys, trainer="ZeroshotCLIP")
    assert 0 < correct == results["clients"]["ZeroshotCLIP"]["0"]["accuracy"]["correct"]


def test_a_second_run_encodes_only_what_is_new(train_cold):
    assert train_cold("first", trainer="COTE")["images_encoded"] > 120
    assert train_cold("other rate", "OPTIM.LR", 0.02, trainer="COTE")["images_encoded"] == 0
    official = ["PROTOCOL", "official", "SEED"]
    assert 0 < train_cold("other seed", *official, 2, trainer="PromptFL")["images_encoded"] <= 120 - 72 - 24
    assert train_cold("other method", *official, 3, trainer="FedTPG")["images_encoded"] == 0


def test_paths_file_names_and_workers_do_not_change_a_run(images, backbone, tmp_path):
    keys = ["FED.ROUNDS", 1, "FED.FINETUNE_EPOCHS", 1]
    support.train(images, backbone, tmp_path / "first", *keys, trainer="COTE")
    moved = shutil.copytree(images, tmp_path / "moved")
    for file in list(moved.rglob("*.png")):
        file.rename(file.with_name(f"é {99 - int(file.stem)}.PNG"))
    support.train(moved, backbone, tmp_path / "second", *keys, "DATALOADER.NUM_WORKERS", 0, trainer="COTE")
    assert_same_run(tmp_path / "first", tmp_path / "second")


def test_a_run_stopped_at_any_write_resumes_to_the_unbroken_result(train_cote, tmp_path, monkeypatch):
    keys = ["FED.CHECKPOINT_SECONDS", 0, "FED.FRACTION", 0.67]
    train_cote("unbroken", *keys)
    replace, writes, stops = Path.replace, [], 0

    def stop_at_every_fourth_write(self, target):
        writes.append(target)
        if len(writes) % 4 == 0:
            raise KeyboardInterrupt
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", stop_at_every_fourth_write)
    while not (tmp_path / "broken/results.json").exists():
        try:
            train_cote("broken", *keys)
        except SystemExit as ending:
            assert ending.code == 130
            stops += 1
        assert stops < 30
    assert stops >= 8
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def test_a_killed_process_resumes_to_the_unbroken_result(train, images, backbone, tmp_path, capsys):
    keys = ["FED.CHECKPOINT_SECONDS", 0, "FED.ROUNDS", 20, "FED.FINETUNE_EPOCHS", 1]
    process = start(support.arguments(images, backbone, tmp_path / "killed", *keys), tmp_path / "console.txt")
    log = tmp_path / "killed/log.txt"
    while process.is_alive() and not (log.exists() and "round 5/" in log.read_text()):
        time.sleep(0.01)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    train("killed", *keys)
    assert " of 20 rounds done" in capsys.readouterr().out
    train("unbroken", *keys)
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")


def test_a_folder_with_other_settings_data_or_weights_is_refused_untouched(train_cote, tmp_path, refusal):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("[!.]*") if path.is_file()}

    train_cote("run")
    before = contents()
    assert "OPTIM.LR is 0.01 there and 0.5 here" in refusal(train_cote, "run", "OPTIM.LR", 0.5)
    assert "TTA.COTE.TAU is 0.9 there and 0.5 here" in refusal(train_cote, "run", "TTA.COTE.TAU", 0.5)
    other_images = support.write_images(tmp_path / "things", seed=1)
    assert "not the same images" in refusal(train_cote, "run", "--dataset", other_images)
    other_weights = support.write_backbone(tmp_path / "tiny", seed=1)
    assert "not the same backbone" in refusal(train_cote, "run", "--backbone", other_weights)
    assert contents() == before


def test_a_folder_in_use_or_of_another_program_is_refused(train, tmp_path, refusal):
    (tmp_path / "coop").mkdir()
    (tmp_path / "coop/log.txt").write_text("epoch [1/200]")
    assert "not from fedprompt" in refusal(train, "coop")
    with filelock.FileLock(tmp_path / "busy/.lock"):
        assert "another run is using" in refusal(train, "busy")


def test_a_damaged_checkpoint_is_named(train, tmp_path, refusal):
    train("run")
    (tmp_path / "run/results.json").unlink()
    (tmp_path / "run/PromptFL/clients/1/round-3.safetensors").write_bytes(b"cut")
    assert "clients/1/round-3.safetensors is missing or damaged" in refusal(train, "run")


def test_a_run_repeats_from_its_own_config_even_with_no_seed_given(train_cote, tmp_path):
    seed = train_cote("first", "SEED", -1)["seed"]
    assert train_cote("first", "SEED", -1)["seed"] == seed >= 0
    main(["train", "--config-file", str(tmp_path / "first/config.yaml"), "--output-dir", str(tmp_path / "second")])
    assert_same_run(tmp_path / "first", tmp_path / "second")


def test_output_folders_group_seeds_and_part_settings(images, backbone, tmp_path, warm_cache):
    for keys in (["SEED", 1], ["SEED", 2], ["OPTIM.LR", 0.1]):
        output = tmp_path / "{dataset}/{trainer}/{settings}/seed{seed}"
        main(support.arguments(images, backbone, output, "FED.ROUNDS", 1, *keys))
    groups = [sorted(run.name for run in group.iterdir()) for group in (tmp_path / "things/PromptFL").iterdir()]
    assert sorted(groups) == [["seed1"], ["seed1", "seed2"]]


def test_model_dir_reuses_the_stages_that_fit(train_cote, tmp_path, monkeypatch, refusal):
    train_cote("first")
    train_cote("fresh", "FED.FINETUNE_LR", 0.1, "TTA.COTE.TAU", 0.3)
    source = ["--model-dir", tmp_path / "first"]
    monkeypatch.setattr(Client, "fit", lambda *_: pytest.fail("trained again"))
    train_cote("reused", *source, "FED.FINETUNE_LR", 0.1, "TTA.COTE.TAU", 0.3)
    assert_same_run(tmp_path / "fresh", tmp_path / "reused")
    monkeypatch.setattr(Client, "take_steps", lambda *_: pytest.fail("fine-tuned again"))
    assert train_cote("validation", *source, "--eval-only", "TEST.SPLIT", "val")["split"] == "val"
    assert "FED.ROUNDS is 3 there and 4 here" in refusal(train_cote, "longer", *source, "FED.ROUNDS", 4)
    assert "no trained PromptFL" in refusal(train_cote, "nothing", "--eval-only")


def test_model_dir_replaces_a_training_that_was_only_begun(train, tmp_path, monkeypatch):
    train("first")
    monkeypatch.setattr(Client, "fit", lambda *_: sys.exit("stopped in the first round"))
    with pytest.raises(SystemExit):
        train("second")
    train("second", "--model-dir", tmp_path / "first", "--eval-only")
    assert_same_run(tmp_path / "first", tmp_path / "second")


def test_model_dir_takes_the_methods_that_match_and_trains_the_rest(train, tmp_path, monkeypatch, capsys, refusal):
    rows, trained, fit = ["TRAINER.ROWS", "FedCoOp,FedTPG"], set(), Client.fit
    train("first", *rows, trainer="FedTPG")
    monkeypatch.setattr(Client, "fit", lambda one, ask: trained.add(one.folder.parts[-3]) or fit(one, ask))
    train("second", *rows, "TRAINER.FEDTPG.N_CTX", 2, "--model-dir", tmp_path / "first", trainer="FedTPG")
    assert trained == {"FedTPG"}
    assert "FedTPG trains anew" in capsys.readouterr().out

    federated = ["FED.MODE", "federated"]  # under which two trainers give a row of one name
    train("coop", *federated, "TRAINER.ROWS", "CoOp", trainer="FedCoOp")
    assert "no finished FedCoOp" in refusal(
        train, "other", *federated, "--model-dir", tmp_path / "coop", trainer="FedCoOp"
    )


@pytest.mark.parametrize(
    ("keys", "notice"),
    [
        (["TRAINER.COOP.N_CTX", 4], "TRAINER.COOP.N_CTX, since the methods of this run read TRAINER.PROMPTFL"),
        (["PROTOCOL", "official"], "FED.ALPHA, since it needs"),
        (["PROTOCOL", "base2new"], "FED.NUM_CLIENTS, since"),
        (["FED.MODE", "centralised"], "FED.ROUNDS, since"),
        (["TRAINER.ROWS", "FedTPG", "FED.FINETUNE_EPOCHS", 2], "FED.FINETUNE_EPOCHS, since only COTE"),
    ],
)
def test_a_key_that_the_run_does_not_read_gets_a_notice(train, capsys, keys, notice):
    train("run", "FED.ROUNDS", 1, "OPTIM.MAX_EPOCH", 1, "TTA.METHODS", "", *keys, trainer="COTE")
    assert f"Not used: {notice}" in capsys.readouterr().out


def test_the_keys_that_a_run_reads_get_no_notice(train_cote, capsys):
    train_cote("run")
    notices = [line.split(",")[0] for line in capsys.readouterr().out.splitlines() if "Not used" in line]
    assert notices == ["Not used: OPTIM.MAX_EPOCH"]


def test_a_nan_loss_stops_the_run_and_leaves_the_last_good_checkpoint(train, tmp_path, registering, refusal):
    @TRAINER_REGISTRY.register()
    class Diverging(TRAINER_REGISTRY.get("PromptFL")):
        steps = 0

        def loss(self, *arguments):
            self.steps += 1
            return super().loss(*arguments) * (torch.nan if self.steps > 20 else 1)  # nine steps make a round

    assert "Diverging.loss became NaN on client 0 in round 3" in refusal(
        train, "run", "FED.CHECKPOINT_SECONDS", 0, trainer="Diverging"
    )
    assert len(read_tensors(tmp_path / "run/Diverging/checkpoint.safetensors")[1]["history"]) == 2
    assert all(tensor.isfinite().all() for tensor in stored_tensors(tmp_path / "run").values())
    assert not (tmp_path / "run/results.json").exists()


def test_a_row_is_named_after_its_mode(train):
    rows = [
        list(train(mode, "FED.MODE", mode, trainer="CoOp")["methods"]) for mode in ("centralised", "federated", "local")
    ]
    assert rows == [["CoOp"], ["FedCoOp"], ["CoOp (local)"]]


def test_random_crops_bypass_the_cache_and_repeat(train, tmp_path):
    crops = ["INPUT.TRANSFORMS", "['random_resized_crop', 'random_flip', 'normalize']"]
    plain = train("plain", trainer="PromptFL")
    assert train("cropped", *crops, trainer="PromptFL")["images_encoded"] == 3 * 72
    assert train("again", *crops, trainer="PromptFL")["rounds"] != plain["rounds"]
    assert_same_run(tmp_path / "cropped", tmp_path / "again")


def test_a_users_adapter_joins_the_table_with_its_own_keys(train, registering):
    @ADAPTER_REGISTRY.register()
    class Either(Adapter):
        defaults = {"PROMPT": "global"}

        def predict(self, model, stream):
            prompt = getattr(model, f"{self.options.PROMPT}_prompt")
            return model.clip.logits(stream.features, prompt).softmax(1), {"images": len(stream)}

    keys = ["FED.FINETUNE_EPOCHS", 5, "TTA.METHODS", "Either"]
    methods = train("global", *keys)["methods"]
    assert methods["Either"] == methods["PromptFL"] != methods["PromptFL+FT"]
    assert train("local", *keys, "TTA.EITHER.PROMPT", "local")["methods"]["Either"] == methods["PromptFL+FT"]


def test_an_adapter_is_refused_before_training_after_a_trainer_with_no_prompt(train, tmp_path, registering, refusal):
    @TRAINER_REGISTRY.register()
    class Probe(Trainer):
        def build(self):
            self.head = torch.nn.Linear(16, len(CLASSES))

        def logits(self, classes, batch):
            return self.head(batch.features)

    assert "COTE needs a single prompt, which Probe does not have" in refusal(
        train, "run", "TTA.METHODS", "COTE", trainer="Probe"
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["--dataset", "cifar1000"], "unknown dataset 'cifar1000'; did you mean cifar100?"),
        (["--dataset", "no/such/folder"], "there is no folder"),
        (["--trainer", "COTT"], "did you mean COTE?"),
        (["TTA.METHODS", "cote"], "did you mean COTE?"),
        (["FED.ROUND", 3], "did you mean FED.ROUNDS?"),
        (["FED.ROUNDS", "many"], "must be a whole number"),
        (["FED.FRACTION", 0], "must be above 0"),
        (["FED.ROUNDS"], "one word short"),
        (["--seed", "one"], "SEED is 'one'"),
        (["--preset", "gpu"], "did you mean cpu?"),
        (["--config-file", "absent.yaml"], "cannot read the config file"),
        (["--colour"], "unrecognized arguments"),
        (["--backbone", "./absent"], "does not exist"),
        (["FED.NUM_CLIENTS", 25], "lower FED.NUM_CLIENTS to 24"),
        (["FED.NUM_CLIENTS", 1], "2 or more"),
        (["DATASET.NUM_SHOTS", 4], "set FED.SHOTS"),
        (["TRAINER.PROMPTFL.N_CTX", 73], "'blue whale.' after 73 context tokens does not fit"),
        (["--model-dir", "."], "no run folder"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_is_written(train, tmp_path, refusal, keys, words):
    assert words in refusal(train, "run", *keys, trainer="COTE")
    assert not (tmp_path / "run").exists()


def test_a_newer_format_is_refused_by_name(train, tmp_path, refusal):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text(json.dumps({"format": 99}))
    assert "format 99" in refusal(train, "run")
