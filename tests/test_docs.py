"""Every command and Python block of the manual runs as it is written, on a tiny CLIP and generated images.

A comment above a block, such as `<!-- needs: a download -->`, exempts it. Its fedprompt commands are then only parsed.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

import fed
from fed.cli.main import main, parser_of
from fed.datasets import demo
from fed.settings import extensions
from fed.settings.config import checked
from fed.settings.values import pairs
from fed.settings.yaml_files import shipped
from fed.speed import measure, stages
from support import CLASSES, FEW_ITERATIONS, ROOT, write_images

NEEDS = "a download", "a GPU", "other machines", "minutes of an idle machine"
BLOCK = re.compile(
    r'(?:<!-- needs: ([^\n]*) -->\n)?^```(\w*)(?: title="([^\n]*)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE
)
SMALL = {"FED.ROUNDS": 2, "OPTIM.MAX_EPOCH": 2, "FED.NUM_CLIENTS": 2, "TTA.VIEWS": 4, **pairs(FEW_ITERATIONS)}
TUTORIAL = ROOT / "docs/own-images.md"


class Block(NamedTuple):
    needs: str
    language: str
    file: str  # the name under which the reader is to save it
    text: str


def blocks_of(page):
    return [Block(*found) for found in BLOCK.findall(page.read_text("utf-8"))]


def lines_of(block):
    """Each command line, without its comment."""
    lines = (re.sub(r"\s+# .*", "", line) for line in block.text.replace("\\\n", " ").splitlines())
    return list(filter(None, lines))


def is_run(block):
    return block.language in ("bash", "python") and not block.needs


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
ALL_BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def as_arguments(line, tmp_path):
    """The words that the line gives to Python or to fedprompt. Bash reads it, and a script runs up to that call."""
    (stubs := tmp_path / "stubs").mkdir(exist_ok=True)
    for name in ("python", "fedprompt", "pytest"):
        # A script first asks with -P whether the project is installed.
        (stubs / name).write_text(f'#!/bin/sh\n[ "$1" = -P ] || printf "%s\\n" {name} "$@"\n')
        (stubs / name).chmod(0o755)
    variables = os.environ | {"PATH": f"{stubs}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", line], env=variables, check=True, capture_output=True, text=True)
    words = done.stdout.splitlines()
    if words[:1] == ["python"] and words[1].endswith("/train.py"):
        return ["fedprompt", "train", *words[2:]]
    return words


def run_line(line, tmp_path, monkeypatch):
    """fedprompt runs in this process, so that torch is imported only once."""
    match as_arguments(line, tmp_path):
        case ["fedprompt", "bench", *words]:
            monkeypatch.setattr(stages, "CLIENTS", 2)
            with measure.briefly():
                main(["bench", *words, "--backbone", fed.DatasetBase.default_backbone])
        case ["fedprompt", *words]:
            main(words)
        case ["python", "-m", "pytest", *_]:
            pass  # these very tests
        case ["pytest", *words]:
            variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), "."])}
            subprocess.run([sys.executable, "-m", "pytest", *words], env=variables, check=True)
        case ["python", script, *words]:
            monkeypatch.setattr(sys, "argv", [script, *words])
            runpy.run_path(script, run_name="__main__")
        case words:
            assert not words  # bash has run it, as with cp


@pytest.fixture
def workplace(backbone, tmp_path, monkeypatch, registering):
    """A folder with the images that the tutorial names, in which every run is small."""
    monkeypatch.setattr(fed.DatasetBase, "default_backbone", str(backbone))
    monkeypatch.setattr(fed.DatasetBase, "preset", SMALL)
    monkeypatch.setattr(demo.Demo, "default_backbone", str(backbone))
    monkeypatch.setattr(demo.Demo, "preset", demo.Demo.preset | SMALL)
    monkeypatch.setattr(demo, "_write_images", lambda folder: write_images(folder, each=20))
    monkeypatch.setattr("fed.remote.site.is_published", lambda name: name == str(backbone))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(extensions, "IMPORTED", [])
    monkeypatch.chdir(tmp_path)
    for seed, site in enumerate(("amazon", "webcam")):
        write_images(tmp_path / "office" / site, CLASSES[:4], seed=seed)
    write_images(tmp_path / "new_photos", CLASSES[:2], each=2, seed=2)
    write_images(tmp_path / "more_photos", ["lamp"], seed=3)
    write_images(tmp_path / "labelled_photos", CLASSES[:4], each=2, seed=4)
    for folder in ("scripts", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)


def run_page(page, tmp_path, monkeypatch):
    names = {"__name__": "__main__"}
    for block in blocks_of(page):
        block = block._replace(text=re.sub(r'(FED\.ROUNDS"?:?) \d+', r"\1 2", block.text))
        if block.file:
            Path(block.file).write_text(block.text, "utf-8")
        elif is_run(block) and block.language == "python":
            exec(block.text, names)
        elif is_run(block):
            for line in lines_of(block):
                run_line(line, tmp_path, monkeypatch)


def as_case(page):
    marks = [pytest.mark.processes] * any("pytest " in block.text for block in blocks_of(page) if is_run(block))
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize(
    "page", [as_case(one) for one in PAGES if one != TUTORIAL and any(map(is_run, blocks_of(one)))]
)
def test_the_page_runs(page, workplace, tmp_path, monkeypatch):
    """The other pages take up the tutorial's two runs."""
    texts = "".join(block.text for block in blocks_of(page) if is_run(block))
    if "runs/office" in texts:
        fed.train("Tally", "office", output_dir="runs/office")
    if "runs/prompt" in texts:
        fed.train("PromptFL", "office", output_dir="runs/prompt", settings={"FED.FINETUNE_EPOCHS": 1})
    run_page(page, tmp_path, monkeypatch)


def test_the_tutorial_runs_from_folders_to_an_updated_model(workplace, tmp_path, monkeypatch, capsys):
    run_page(TUTORIAL, tmp_path, monkeypatch)
    assert all((tmp_path / name).stat().st_size for name in ("office.html", "office.csv", "labels.csv", "office.onnx"))
    updated = fed.Run("runs/with_lamps").results
    assert list(updated["methods"]) == ["ZeroshotCLIP", "Tally"]
    assert updated["images_encoded"] <= 20
    assert [site["images"] for site in updated["update"].values()] == [24, 24]
    assert "Like none of the classes" in capsys.readouterr().err


def test_every_block_names_its_language_and_any_exemption_is_a_known_one():
    assert len(ALL_BLOCKS) * 2 == sum(page.read_text("utf-8").count("```") for page in PAGES)
    assert {block.language for block in ALL_BLOCKS} <= {"bash", "python", "yaml", "text"}
    assert {block.needs for block in ALL_BLOCKS} <= {"", *NEEDS}


def test_the_exempt_commands_name_real_scripts_flags_keys_and_grids(workplace, tmp_path):
    lines = [line for block in ALL_BLOCKS if block.needs for line in lines_of(block)]
    assert all((ROOT / file).is_file() for file in re.findall(r"\b(?:scripts|tests)/\w+\.\w+", "\n".join(lines)))
    ours = [line for line in lines if re.match(r"(\w+=\S+ )*(fedprompt|bash scripts/(cote|fedcsap))", line)]
    assert len(ours) > 15
    for line in ours:
        _, command, *words = as_arguments(line, tmp_path)
        parsed = parser_of(command).parse_intermixed_args(words)
        checked(pairs(getattr(parsed, "overrides", ())))
        assert command != "benchmark" or parsed.grid in shipped("benchmarks")


def test_the_citation_is_of_this_release():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))["version"] == fed.__version__


def test_the_charts_and_tables_show_the_committed_measurements():
    charts = runpy.run_path(str(ROOT / "scripts/charts.py"))
    scores, stages = charts["measured_accuracy"](), charts["measured_speed"]()
    results, performance = ((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("results", "performance"))
    streams = dict.fromkeys(stream for _, stream in scores)
    for method in {method for method, _ in scores}:
        assert " | ".join([method, *(f"{scores[method, stream]:.2f}" for stream in streams)]) in results
    for figures in stages.values():
        assert f"| {figures['seconds_ours']:.3g} | {figures['seconds_plain']:.3g} | " in performance
    (accuracy,), (speed,) = charts["accuracy_chart"]().axes, charts["speed_chart"]().axes
    assert accuracy.containers[-1].datavalues[-1] == scores["Tally with Blend", "avg"]
    assert list(speed.containers[-1].datavalues) == [figures["seconds_ours"] for figures in stages.values()]
    drawn = (ROOT / "docs/pictures/speed.svg").read_text("utf-8")
    assert all(charts["as_ratio"](figures["speedup"]) in drawn for figures in stages.values())
    drawn = (ROOT / "docs/pictures/accuracy.svg").read_text("utf-8")
    assert all(f">{scores[method, 'avg']:.0f}<" in drawn for method in charts["METHODS"])
    readme = (ROOT / "README.md").read_text("utf-8")
    assert all(f"{scores[method, 'avg']:.1f}%" in readme for method in ("Routing", "PromptFL+FT", "Tally with Blend"))
