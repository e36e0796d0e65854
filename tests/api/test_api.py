"""The Python calls give what the commands give."""

import csv
import io
from importlib import metadata

import numpy as np
import pytest
import torch
from PIL import Image

import fed
import support
from fed.cli.main import main
from fed.federation.client import Client

SMALL = {"FED.ROUNDS": 2, "FED.NUM_CLIENTS": 2, "OPTIM.LR": 0.01}


@pytest.fixture
def train(images, backbone, tmp_path, monkeypatch, warm_cache, registering):
    monkeypatch.chdir(tmp_path)

    def call(trainer="PromptFL", dataset=images, settings=None, **options):
        settings = settings if isinstance(settings, list) else SMALL | (settings or {})
        return fed.train(trainer, dataset, backbone=backbone, settings=settings, **options)

    return call


class Mine(fed.Trainer):
    defaults = {"N_CTX": 2}

    def build(self):
        self.ctx = torch.nn.Parameter(0.02 * torch.randn(self.options.N_CTX, 16))

    def prompt(self, classes):
        return fed.Prompt(self.ctx, classes.names)


class Same(fed.Adapter):
    def predict(self, model, stream):
        return model.logits(stream).softmax(1), {}


class Still(fed.Server):
    def update(self, aggregate):
        return self.shared


def test_it_equals_the_command_and_returns_a_finished_run_again(train, images, backbone, tmp_path, monkeypatch, capsys):
    run = train(settings={"FED": {"FINETUNE_EPOCHS": np.int64(1)}}, quiet=True)
    assert not capsys.readouterr().out
    keys = [str(word) for pair in SMALL.items() for word in pair]
    flags = ["--trainer=PromptFL", f"--dataset={images}", f"--backbone={backbone}", "--seed=1", "--output-dir=command"]
    main(["train", *flags, *keys, "FED.FINETUNE_EPOCHS", "1"])
    support.assert_same_run(run.folder, tmp_path / "command")
    assert repr(fed.Run("command")).splitlines()[3:7] == repr(run.table).splitlines()
    assert repr(run.table) in capsys.readouterr().out
    assert run.folder.match("output/things/PromptFL/*/seed1") and run.settings["FED.ROUNDS"] == 2

    stored = support.stored_tensors(run.folder)
    assert run.prompt().context.equal(stored["PromptFL/checkpoint.safetensors:ctx"])
    assert run.prompt(client=1).context.equal(stored["PromptFL/clients/1/personalised.safetensors:ctx"])
    assert "client 1, fine-tuned, adapted by TDA" in str(run.predictor(1, adapter="TDA"))
    monkeypatch.setattr(Client, "take_steps", lambda *_: pytest.fail("trained again"))
    assert train(settings={"FED.FINETUNE_EPOCHS": 1}).folder == run.folder
    assert list(train(adapters="TDA", model_dir=run).table) == ["PromptFL", "TDA"]


def test_classes_need_no_decorator(train, images):
    run = train(Mine, adapters=[Same, "TDA"], server=Still, settings={"TRAINER.MINE.N_CTX": 3})
    assert run.table["Same"] == run.table["Mine"]
    assert run.prompt().context.equal(train(Mine, settings={"TRAINER.MINE.N_CTX": 3, "OPTIM.LR": 0}).prompt().context)
    assert run.prompt().context.shape == (3, 16)
    assert len(run.predictor(adapter=Same).predict(images / "cat")) == 20


def test_a_dataset_object_equals_its_class_and_is_left_unchanged(train):
    pixels = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
    items = [fed.Datum(str(at), at % 2, classname=("cat", "dog")[at % 2], pixels=one) for at, one in enumerate(pixels)]

    class Noise(fed.DatasetBase):
        def __init__(self, cfg):
            super().__init__(items[:16], test=items[16:])

    given, shots = fed.DatasetBase(items[:16], test=items[16:]), {"DATASET.NUM_SHOTS": 4}
    support.assert_same_run(train(dataset=given, settings=shots).folder, train(dataset=Noise, settings=shots).folder)
    assert len(given.train_x) == 16


def test_names_stay_text_in_a_notebook(train, tmp_path):
    for site in ("<b>north", "south"):
        support.write_images(tmp_path / "<i>sites" / site, support.CLASSES[:2], each=6, seed=len(site))
    run = train(dataset="<i>sites")
    for shown in (run, run.table, fed.compare(run)):
        html = shown._repr_html_()
        assert "<table>" in html and "&lt;b&gt;north" in html and "<b>" not in html and "<i>" not in html


def test_grids_and_reports_as_data(train, images, backbone, capsys):
    methods = {"Mine": {"run": Mine, "choose": {"OPTIM.LR": [0.0, 1e38]}}, "ZeroshotCLIP": {}}
    grid = {"methods": methods, "set": {"FED.ROUNDS": 2, "FED.NUM_CLIENTS": 2, "MODEL.BACKBONE.NAME": backbone}}
    report = fed.benchmark(grid, datasets=images, seeds=range(1, 3))
    assert [(row["method"], row["seeds"]) for row in report] == [("Mine", 2), ("ZeroshotCLIP", 2)]
    assert "NaN" in report.failures[0] and report.failures[0] in repr(report)
    assert fed.compare("output/benchmarks/grid.json") == report

    runs = [train(seed=seed) for seed in (1, 2)]
    (row,), scores = fed.compare(runs), [run.table["PromptFL"]["accuracy"] for run in runs]
    assert (row["mean"], row["sample_sd"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    capsys.readouterr()
    main(["report", "output/things", "--format", "csv"])
    assert list(next(csv.DictReader(io.StringIO(capsys.readouterr().out)))) == list(row)


def test_runs_with_other_settings_get_rows_of_their_own(train):
    runs = {
        (rule, seed): train(server=rule, seed=seed, preset=None) for rule in ("FedAvg", "FedAdam") for seed in (1, 2)
    }
    found = [(row["method"], row["seeds"]) for row in fed.compare(runs.values())]
    assert found == [("PromptFL (FED.SERVER FedAvg)", 2), ("PromptFL (FED.SERVER FedAdam)", 2)]


def test_a_mistake_raises_and_never_exits(train, images):
    for call, words in [
        (lambda: train("PromptFl"), "did you mean PromptFL"),
        (lambda: train(Same), "the trainer is the class Same; give a name, or a class that extends fed.Trainer"),
        (lambda: train(dataset=3), "the dataset is an int"),
        (lambda: train(adapters=Same(None)), "the adapter is a Same"),
        (lambda: train(settings={"FED.ROUND": 1}), "did you mean FED.ROUNDS"),
        (lambda: train(settings=["FED.ROUNDS", 1]), "must be a dict"),
        (lambda: train("FedCoCoOp").prompt(), "no single prompt"),
        (lambda: fed.Run(images), "is no run folder"),
        (lambda: fed.compare(), "was given nothing"),
        (lambda: fed.benchmark({"methods": ["PromptFL"]}, datasets="gone/folder"), "no run of the grid finished"),
    ]:
        with pytest.raises(fed.UserError, match=words):
            call()


def test_an_image_in_memory_is_labelled_as_its_file_is(train, images, tmp_path):
    predictor, upright = train().predictor(), Image.open(images / "cat/0.png")
    turned, exif = tmp_path / "turned.png", Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(turned, exif=exif)
    opened, array = Image.open(turned), np.asarray(upright)
    forms = [upright, opened, array, np.asarray(upright.convert("RGBA")), turned.read_bytes(), turned]
    expected = dict(predictor.predict(images / "cat/0.png", top_k=6)[0].top)
    found = predictor.predict(iter(forms), top_k=6)
    assert [one.image for one in found] == [0, 1, 2, 3, 4, turned]
    for one in [*found, *(predictor.predict(form, top_k=6)[0] for form in forms)]:
        assert dict(one.top) == pytest.approx(expected, abs=1e-5)
    assert opened.size == upright.size[::-1]  # the caller's image is not turned
    assert len(predictor.predict(np.stack([array] * 3))) == 3

    for wrong, words in [
        (array / 255, "must be uint8"),
        (array.transpose(2, 0, 1), r"uint8 \[3, 20, 24\]"),
        (b"no image", "at position 0"),
        (torch.zeros(3, 8, 8), "image 0 is a tensor"),
        ([upright, None], "image 1 is None"),
    ]:
        with pytest.raises(fed.UserError, match=words):
            predictor.predict(wrong)
    assert predictor.predict([b"no image", upright], skip_unreadable=True).skipped == [0]


def test_the_version_is_the_installed_one():
    assert fed.__version__ == metadata.version("fedprompt")
