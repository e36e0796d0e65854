"""The scripts, the smaller commands and the wheel."""

import io
import json
import os
import pty
import shutil
import subprocess
import sys
import termios
import zipfile
from functools import partial
from pathlib import Path

import pytest

import support
from fed import ADAPTER_REGISTRY, TRAINER_REGISTRY
from fed.cli.main import main
from fed.utils.progress import progress
from support import ROOT


def script(name, *arguments, cwd, **environment):
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", ROOT / "scripts" / name, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.processes
def test_both_scripts_run_the_demo_from_any_folder(tmp_path):
    (tmp_path / "my runs").mkdir()
    for name, keys in (("cote.sh", []), ("fedcsap.sh", ["FED.ROUNDS", 2])):
        done = script(name, "demo", 1, *keys, cwd=tmp_path / "my runs")
        assert (done.returncode, done.stderr) == (0, "")
        assert "This is a demonstration" in done.stdout
        assert f"The real benchmark is: bash scripts/{name}" in done.stdout
    cote, fedcsap = (
        json.loads(file.read_text())["methods"]
        for file in sorted(tmp_path.glob("my runs/output/demo/*/*/seed1/results*"))
    )
    assert len(fedcsap) == 8
    assert cote["PromptFL+FT"]["ori"] > cote["ZeroshotCLIP"]["ori"] > 70
    assert cote["COTE"]["ooc"] > cote["PromptFL+FT"]["ooc"] + 3
    assert list(cote) == ["ZeroshotCLIP", "PromptFL", "PromptFL+FT", "COTE", "Blend", "Tally"]
    assert cote["Blend"]["avg"] > cote["COTE"]["avg"]
    (page,) = tmp_path.glob("my runs/output/demo/COTE/*/seed1/report.html")
    assert f"{cote['Blend']['avg']:.2f}" in page.read_text("utf-8")


def test_train_writes_a_page_and_keeps_one_that_was_edited(images, backbone, tmp_path, capsys):
    page = tmp_path / "report.html"
    words = ["train", f"--dataset={images}", f"--backbone={backbone}", f"--output-dir={tmp_path}", "--report"]
    main([*words[:3], f"--output-dir={tmp_path / 'another'}", "--trainer=NearestMean"])
    for _ in range(2):
        main(words)
        assert capsys.readouterr().out.endswith(f"Open in a browser: {page}\n")
    assert "Tally" in page.read_text("utf-8")
    assert "NearestMean" not in page.read_text("utf-8")
    page.write_text("my notes")
    main(words)
    assert "is left as it is" in capsys.readouterr().out
    assert page.read_text() == "my notes"


@pytest.mark.parametrize("name", ["cote.sh", "fedcsap.sh"])
def test_a_script_with_no_seed_prints_its_usage(tmp_path, name):
    done = script(name, "demo", cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith(f"usage: bash scripts/{name}")


def test_list_shows_everything_registered_with_a_line_on_it(capsys):
    main(["list"])
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    described = {line[0] for line in lines if len(line) == 2}
    assert {*TRAINER_REGISTRY.registered_names(), *ADAPTER_REGISTRY.registered_names(), "dtd", "all"} <= described
    assert {"iid", "dirichlet", "pathological", "domain", "cote_table1"} <= described


def test_a_terminal_gets_bars_with_the_time_left_and_the_log_gets_none(train, tmp_path, monkeypatch):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    monkeypatch.setattr("fed.federation.loop.progress", partial(progress, mininterval=0))
    with os.fdopen(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        train("run", "TRAINER.ROWS", "PromptFL")
        shown = os.read(screen, 100_000).decode()
    os.close(screen)
    assert "| 2/3 [00:00<00:00" in shown
    assert "%|" not in (tmp_path / "run/log.txt").read_text()


def test_a_name_that_the_terminal_cannot_spell_is_escaped(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    support.train(support.write_images(tmp_path / "猫"), backbone, tmp_path / "run", trainer="ZeroshotCLIP")
    assert rb"\u732b, backbone tiny" in shown.getvalue()


def test_a_wheel_holds_every_file_and_nothing_but_fed_and_shadows_nothing(tmp_path):
    source = tmp_path / "source"
    folders = ("fed", "trainers", "datasets", "configs")
    for folder in folders:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    expected = {f"fed/{file.relative_to(source)}".replace("fed/fed/", "fed/") for file in source.rglob("*.*")}
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", "train.py"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected

    # Installed, and used from a folder that has these names for itself, as a CoOp checkout does.
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    for name in folders[1:]:
        (tmp_path / "theirs" / name).mkdir(parents=True)
        (tmp_path / "theirs" / name / "__init__.py").write_text("THEIRS = True")
    program = (
        "import fed, datasets, trainers, configs; assert datasets.THEIRS and trainers.THEIRS and configs.THEIRS;"
        "import inspect; print(inspect.getfile(fed.DATASET_REGISTRY.get('EuroSAT')))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path / "theirs", env=environment, text=True
    )
    assert Path(printed.strip()) == tmp_path / "site/fed/datasets/coop.py"
