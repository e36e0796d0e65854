import csv
import json
import re
from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from reporting import NASTY, edit, line_of

import fed
from fed.clip.weights import openai_model
from fed.report.collect import collect
from fed.report.pictures import pictures
from fed.report.sheets import sheets_of
from fed.report.tables import tables_of
from fed.settings.yaml_files import load_yaml, shipped

UNTUNED = {"method": "PromptFL", "trainer": "TRAINER.PROMPTFL", "personalised": False, "adapter": "TTA.COTE"}


def write_index(folder, rows, within=None):
    cells = [
        {"label": label, "sweep": sweep, "chosen": {}, "trials": [], "runs": [str(run)]}
        for label, (run, sweep) in rows.items()
    ]
    (folder / "grid.json").write_text(json.dumps({"format": 1, "title": "<script>", "within": within, "cells": cells}))
    return folder / "grid.json"


def test_mean_and_deviation_against_hand_values(runs, report):
    for seed, score in enumerate((60, 62, 67), 1):
        edit(runs / f"seed{seed}/results.json", lambda results, at=score: results["methods"]["COTE"].update(ori=at))
    text = report(runs, runs / "seed1", runs / "seed2/results.json")  # a run named twice counts once
    assert re.fullmatch(r"COTE 63\.00 ± 3\.61 .* 3", line_of("COTE", text))  # √((9 + 1 + 16) / 2)
    assert "divides by n − 1" in text
    assert "±" not in report(runs / "seed1")


def test_only_rows_whose_settings_differ_are_kept_apart(runs, report, refusal):
    edit(runs / "seed2/run.json", lambda record: record["settings"].update({"TTA.TPT.LR": 1}))
    assert line_of("COTE", report(runs)).endswith(" 3")
    edit(runs / "seed2/run.json", lambda record: record["settings"].update({"FED.FINETUNE_LR": 0.5}))
    text = report(runs)
    assert line_of("PromptFL", text).endswith(" 3")
    assert re.search(
        r"^PromptFL\+FT \(FED.FINETUNE_LR -1.0\) .* 2\n.*\(FED.FINETUNE_LR 0.5\) .* 1$", text, re.MULTILINE
    )
    edit(runs / "seed3/run.json", lambda record: record["settings"].update(backbone="other"))
    assert "not the same backbone" in refusal(report, runs / "seed1", runs / "seed3")


def test_what_is_no_finished_run_is_named(runs, report, refusal):
    (runs / "seed3/results.json").unlink()
    assert f"{runs / 'seed3'} has not finished" in report(runs)
    assert "no finished run" in refusal(report, runs / "seed3")
    assert "there is no" in refusal(report, runs / "seed4")
    assert "no benchmark's index" in refusal(report, runs / "seed1/run.json")
    assert "gives no format" in refusal(report, runs, "-o", runs / "table.xlsx")


def test_names_stay_text_in_csv_latex_and_markdown(runs, report, tmp_path):
    report(runs, "-o", tmp_path / "table.CSV")
    rows = list(csv.DictReader((tmp_path / "table.CSV").read_text("utf-8-sig").splitlines()))
    assert (len(rows), {row["dataset"] for row in rows}) == (4 * 5, {f"'{NASTY}"})
    scores = [json.loads(file.read_text())["methods"]["COTE"]["avg"] for file in runs.glob("*/results.json")]
    assert float(rows[-1]["mean"]) == pytest.approx(sum(scores) / 3, abs=1e-4)
    latex = report(runs, "--format", "latex")
    assert (
        r"=1+1 \ensuremath{<}img src=x\ensuremath{>} {[}a]\&b\_c{\textbar}\{d\}\% \$e{\textasciicircum}\$ \#" in latex
    )
    assert latex.isascii()
    assert r"=1+1 \<img src=x\> \[a\]\&b\_c\|{d}% \$e^\$ \#" in report(runs, "--format", "markdown")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.pictures = set(), "", {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            svg = b64decode(dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,"))
            self.pictures[dict(attributes)["alt"]] = {text.strip() for text in ElementTree.fromstring(svg).itertext()}

    def handle_data(self, data):
        self.text += data


@pytest.mark.filterwarnings("error")
def test_the_page_holds_its_pictures_and_names_stay_text(runs, report, tmp_path):
    grid = write_index(tmp_path, {f"<b>tau {at}": (runs / f"seed{at}", ["TTA.COTE.TAU", at]) for at in (1, 2)})
    page = Page(report(grid, runs, "--format", "html"))
    assert not page.tags & {"script", "link", "b"}
    assert NASTY in page.text
    accuracy, sweep, histogram, routes, rounds = page.pictures.values()
    assert {"OoC", "PromptFL+FT"} <= accuracy
    assert {"TTA.COTE.TAU", "<b>tau"} <= sweep
    assert {"<script>", "$x^$ & 猫"} <= histogram
    assert {"ψ", "global route"} <= routes
    assert {"Training loss", "Validation accuracy (%)", "PromptFL"} <= rounds


def test_long_class_names_leave_the_histograms_their_height(runs, report, monkeypatch):
    for file in runs.glob("*/run.json"):
        edit(file, lambda record: record["class_lists"][0]["names"].append("Herbaceous Vegetation Land"))
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda one, *given, **rest: figures.append(one) or save(one, *given, **rest))
    report(runs, "--format", "html")
    (histograms,) = (axes for figure in figures for axes in figure.axes if axes.images)
    assert histograms.get_position().height * histograms.figure.get_figheight() > 1.4


def as_the_papers(run, settings=(), **changes):
    """Makes a run look like one on all of CIFAR-100 with OpenAI's weights."""
    facts = {"dataset": "cifar100", "test_images": {"cifar100": 10_000}, "openai_model": "ViT-B-16"}
    edit(run / "results.json", lambda results: results.update(facts | changes))
    paper = {"DATASET.NAME": "CIFAR100", "FED.ALPHA": 0.01}
    edit(run / "run.json", lambda record: record["settings"].update(paper | dict(settings)))
    return run


@pytest.mark.parametrize(
    ("settings", "changes", "figure"),
    [
        ({}, {}, "(71.08)"),
        ({"TTA.COTE.STATISTIC": "gini"}, {}, "(67.14)"),
        ({"TTA.COTE.LAMBDA": 0.7}, {}, ""),
        ({"FED.ALPHA": 0.1}, {}, ""),
        ({"TEST.SPLIT": "val"}, {}, ""),
        ({"DATASET.NAME": "ImageFolder"}, {}, ""),
        ({}, {"openai_model": ""}, ""),
        ({}, {"methods": {"COTE": {"avg": 1}}, "rows": {"COTE": UNTUNED}}, ""),
        ({}, {"openai_model": "ViT-B-32"}, ""),
        ({}, {"test_images": {"cifar100": 5000}}, ""),
    ],
)
def test_the_papers_figure_stands_only_beside_its_backbone_and_data(runs, report, settings, changes, figure):
    text = report(as_the_papers(runs / "seed1", settings, **changes))
    assert re.findall(r"\([\d.]+\)", line_of("COTE", text))[-1:] == [figure] * bool(figure)


def test_a_check_flags_any_weights_beyond_half_a_point_and_other_data(runs, report, tmp_path):
    facts = {"dataset": "dtd", "test_images": {"dtd": 1692}, "protocol": "coop_base2new", "official_split": True}
    facts |= {"methods": {"ZeroshotCLIP": {"base": 53.74, "new": 59.39}}, "openai_model": ""}
    run = as_the_papers(runs / "seed1", {"PROTOCOL": "coop_base2new"}, **facts)
    check = write_index(tmp_path, {"ZeroshotCLIP": (run, None)}, within=0.5)
    assert line_of("ZeroshotCLIP", report(check)) == "ZeroshotCLIP 53.74 (53.24) 59.39 (59.90) ! 1"
    assert line_of("ZeroshotCLIP", report(run)) == "ZeroshotCLIP 53.74 59.39 1"
    edit(run / "results.json", lambda results: results.update(test_images={"dtd": 1600}))
    assert "! Not checked, since dtd has 1,600 test images, not 1,692." in report(check)


def test_base_to_new_gets_a_table_for_each_dataset_and_the_papers_mean(runs, report):
    paper, scores = load_yaml(shipped("published")["fedcsap"]), {"local": 1, "base": 2, "new": 3, "hm": 4}
    facts = {"dataset": "+".join(paper["trained_on"]), "test_images": paper["test_images"], "official_split": True}
    facts |= {"methods": {"CoOp": scores}, "datasets": {name: {"CoOp": scores} for name in paper["trained_on"]}}
    facts["rows"] = {"CoOp": {"method": "CoOp", "trainer": "TRAINER.COOP", "personalised": False, "adapter": ""}}
    text = report(as_the_papers(runs / "seed1", {"PROTOCOL": "base2new", "DATASET.NUM_SHOTS": 8}, **facts))
    assert (text.count("\nCoOp "), text.count("(83.41)")) == (10, 1)


def test_the_published_averages_add_up():
    """Which catches a slip in copying them."""
    for entry in load_yaml(shipped("published")["cote"])["figures"]:
        for figures in (one for key, one in entry.items() if key not in ("row", "settings")):
            *streams, mean = figures.values()
            assert sum(streams) / len(streams) == pytest.approx(mean, abs=0.011)
    (entry,) = load_yaml(shipped("published")["zero_shot"])["figures"]
    columns = zip(*(one.values() for key, one in entry.items() if key != "row"), strict=True)
    assert [round(sum(column) / 11, 2) for column in columns] == [69.34, 74.22]


def test_only_sure_names_count_as_openais_weights(backbone):
    assert set(map(openai_model, ["ViT-B/16", "ViT-B-16:openai", "ViT-B-16-quickgelu/openai"])) == {"ViT-B-16"}
    others = ["ViT-B-16:laion2b_s34b_b88k", str(backbone), str(backbone / "open_clip_model.safetensors")]
    assert set(map(openai_model, others)) == {""}


def test_a_method_with_no_loss_is_not_among_the_training_curves(images, backbone, tmp_path):
    keys = {"TRAINER.ROWS": "PromptFL,Tally", "FED.ROUNDS": 1, "FED.NUM_CLIENTS": 2}
    run = fed.train("PromptFL", images, backbone=backbone, output_dir=tmp_path, settings=keys)
    (sheet,) = sheets_of(tables_of(collect([run.folder])))
    _, figure = dict(pictures(sheet))["rounds"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["PromptFL"]
