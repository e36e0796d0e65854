"""No result is reused for other code, other defaults or other data, in `train` or in `benchmark`."""

import importlib
import json
import shutil
import sys
from dataclasses import replace

import pytest

from fed import TRAINER_REGISTRY
from fed.cli.main import main
from fed.federation.client import Client
from fed.settings import extensions
from fed.utils.code import code_hash
from support import arguments

METHOD = '''"""My method."""
import torch
from fed import TRAINER_REGISTRY, Prompt, Trainer
from my_helpers import weight

@TRAINER_REGISTRY.register()
class Mine(Trainer):
    defaults = {"N_CTX": 2}

    def build(self):
        self.ctx = torch.nn.Parameter(0.02 * torch.randn(self.options.N_CTX, 16))

    def prompt(self, classes):
        return Prompt(self.ctx, classes.names)

    def loss(self, classes, batch, labels):
        return weight() * super().loss(classes, batch, labels)  # weighted
'''
FILES = {
    "mine.py": METHOD,
    "my_helpers/__init__.py": "from .weights import weight",
    "my_helpers/weights.py": "def weight():\n    from my_numbers import ONE\n    return ONE",
    "my_numbers.py": "ONE = 1.0",
}
EDITS = {
    "loss": ("mine.py", "return weight() *", "return 3 * weight() *"),
    "default": ("mine.py", '"N_CTX": 2', '"N_CTX": 3'),
    "helper": ("my_numbers.py", "1.0", "3.0"),
}


class Project:
    """A user's files. Each command imports them anew, as a new process would."""

    def __init__(self, folder, images, backbone):
        self.folder, self.images, self.backbone = folder, images, backbone
        for name, text in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def forget(self):
        extensions.IMPORTED.clear()
        importlib.invalidate_caches()
        for name in [name for name in sys.modules if name.startswith(("my_helpers", "my_numbers"))]:
            del sys.modules[name]

    def command(self, *words):
        self.forget()
        main([*map(str, words), f"--import={self.folder / 'mine.py'}"])
        return {file.parent: json.loads(file.read_text()) for file in self.folder.rglob("results.json")}

    def train(self, output="run", *keys):
        small = ["PROTOCOL", "official", "FED.ROUNDS", 1, *keys]
        return self.command(*arguments(self.images, self.backbone, self.folder / output, *small, trainer="Mine"))

    def benchmark(self, *words, methods=("Mine",)):
        keys = {"MODEL.BACKBONE.NAME": str(self.backbone), "FED.ROUNDS": 1, "FED.NUM_CLIENTS": 2}
        grid = {"datasets": [str(self.images)], "set": keys, "methods": list(methods)}
        (self.folder / "grid.yaml").write_text(json.dumps(grid))
        return self.command("benchmark", self.folder / "grid.yaml", "--output-dir", self.folder / "grid", *words)


@pytest.fixture
def project(tmp_path, images, backbone, warm_cache, registering, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python misses an edit of the same size within a second
    made = Project(tmp_path / "project", images, backbone)
    yield made
    made.forget()


def forbid_training(monkeypatch):
    monkeypatch.setattr(Client, "take_steps", lambda *_: pytest.fail("trained again"))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_gives_a_message_or_a_new_result_and_a_report_keeps_both(project, refusal, capsys, edit):
    project.train()
    project.train("by/{settings}")
    before = project.benchmark()
    project.edit(*EDITS[edit])
    words = "TRAINER.MINE.N_CTX is 2 there and 3 here" if edit == "default" else "not the same code of Mine"
    assert words in refusal(project.train)
    assert words in refusal(project.train, "other", "--model-dir", project.folder / "run")
    project.train("by/{settings}")
    new = [results for folder, results in project.benchmark().items() if folder not in before]
    assert len(new) == 2
    assert not any(results["rounds"] == old["rounds"] for results in new for old in before.values())
    capsys.readouterr()
    main(["report", str(project.folder / "by")])
    shown = capsys.readouterr().out
    assert "Mine (version 1)" in shown and "Mine (version 2) is in" in shown


def test_comments_docstrings_layout_and_place_strand_nothing(project, monkeypatch, tmp_path):
    project.train()
    before = project.benchmark()
    project.edit("mine.py", "# weighted", "# scaled\n\n")
    project.edit("mine.py", "My method.", "Our method.")
    project.edit("my_helpers/weights.py", "return ONE", "return (ONE)  # for now")
    forbid_training(monkeypatch)
    assert project.train() == project.benchmark() == before
    hashed = code_hash(TRAINER_REGISTRY.classes.pop("Mine"))
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place != str(project.folder)])
    project.folder = project.folder.rename(tmp_path / "moved")
    project.train()
    assert code_hash(TRAINER_REGISTRY.get("Mine")) == hashed


def test_a_file_that_was_edited_but_not_imported_again_is_not_taken_for_the_new_code(project):
    project.command("list")
    project.edit(*EDITS["loss"])
    running = code_hash(TRAINER_REGISTRY.get("Mine"))
    project.command("list")
    assert code_hash(TRAINER_REGISTRY.get("Mine")) != running


PRELUDE = """
import argparse, dataclasses, enum, os, pathlib, torch, yacs.config
from torch.nn import functional as F
class Plain:
    def __init__(self, rate): self.rate = rate
@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float
Kind = enum.Enum("Kind", "A B")
A, B = (1, 2), (3, 4)
"""


def typed_in(variables, expression):
    space = {"__name__": "typed_in"}
    exec(f"{PRELUDE}\n{variables}\nclass Mine:\n    def loss(self, classes):\n        return {expression}", space)
    return code_hash(space["Mine"])


@pytest.mark.parametrize(
    ("one", "other", "expression"),
    [
        ("X = {'rate': 1}", "X = {'rate': 2}", "X['rate']"),
        ("X = {'rate': 1}", "X = {'rate': 2}", "X.get(classes)"),
        ("X = Plain(1)", "X = Plain(2)", "X.rate"),
        ("X = Plain(1)", "X = Plain(2)", "print(X)"),
        ("X = Slotted(1)", "X = Slotted(2)", "print(X)"),
        ("X = yacs.config.CfgNode({'A': {'B': 1}})", "X = yacs.config.CfgNode({'A': {'B': 2}})", "X.A.B"),
        ("X = torch.nn.CrossEntropyLoss()", "X = torch.nn.CrossEntropyLoss(label_smoothing=0.5)", "X(classes)"),
        ("X = F.relu", "X = F.silu", "X(classes)"),
        ("X = torch.sin", "X = torch.cos", "X(classes)"),
        ("X = lambda a: a", "X = lambda a: -a", "X(classes)"),
        ("X = torch.ones(9999)", "X = torch.ones(9999); X[5000] = 0", "X"),
        ("X = Kind.A", "X = Kind.B", "X"),
        ("X = pathlib.Path('a')", "X = pathlib.Path('b')", "X"),
        ("X = A", "X = B", "A, B, X"),
        ("os.environ['WEIGHT'] = '1'", "os.environ['WEIGHT'] = '2'", "os.environ.get('WEIGHT')"),
    ],
)
def test_the_variables_that_a_method_reads_count_as_its_code(one, other, expression, monkeypatch):
    monkeypatch.setenv("WEIGHT", "0")
    assert typed_in(one, expression) == typed_in(one, expression) != typed_in(other, expression)
    assert typed_in(one, expression) != typed_in(one, f"({expression}), 1")


@pytest.mark.parametrize(
    ("variables", "expression"),
    [
        ("names = [{}]", "classes.names"),
        ("args = argparse.Namespace(rate=1, seed={})", "args.rate"),
        ("cfg = dict(rate=1, seed={})", "cfg['rate']"),
        ("os.environ['WEIGHT'] = '{}'", "os.environ['HOME']"),
    ],
)
def test_those_that_it_does_not_read_do_not(variables, expression, monkeypatch):
    monkeypatch.setenv("WEIGHT", "0")
    assert typed_in(variables.format(1), expression) == typed_in(variables.format(2), expression)


def test_a_changed_default_of_ours_is_noticed(project, refusal, monkeypatch, capsys):
    def train(folder, *keys):
        project.command(*arguments(project.images, project.backbone, project.folder / folder, "FED.ROUNDS", 1, *keys))

    train("runs/first")
    project.benchmark(methods=["FedTPG"])
    for name, key, value in (("CoOp", "CLASS_TOKEN_POSITION", "front"), ("FedTPG", "HEADS", 2)):
        defaults = TRAINER_REGISTRY.get(name).defaults
        monkeypatch.setitem(defaults, key, replace(defaults[key], default=value))
    assert "CLASS_TOKEN_POSITION is 'end' there and 'front' here" in refusal(train, "runs/first")
    assert "HEADS is 4 there and 2 here" in refusal(project.benchmark, methods=["FedTPG"])
    train("runs/second", "SEED", 2)
    main(["report", str(project.folder / "runs")])
    assert "PromptFL (version 2)" in capsys.readouterr().out
    forbid_training(monkeypatch)
    train("runs/first", "TRAINER.PROMPTFL.CLASS_TOKEN_POSITION", "end")


def test_a_benchmark_knows_its_data_and_weights_by_content(project, refusal, tmp_path):
    project.images = shutil.copytree(project.images, tmp_path / "things")
    project.benchmark()
    for old, new in (("cat", "x"), ("rose", "cat"), ("x", "rose")):
        (project.images / old).rename(project.images / new)
    for flags in ([], ["--dry-run"]):
        assert "not the same images" in refusal(project.benchmark, *flags)


def as_first_released(folder):
    record = json.loads((folder / "run.json").read_text())
    record["settings"] = {key: value for key, value in record["settings"].items() if "code of" not in key}
    del record["defaults"], record["presets"]
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("command", ["train", "benchmark"])
def test_a_folder_of_the_first_release_resumes_and_then_knows_its_code(project, monkeypatch, refusal, command):
    run = (lambda: project.train("{settings}")) if command == "train" else project.benchmark
    with monkeypatch.context() as patch:
        patch.setattr("fed.runs.lineup.code_hash", lambda _: "")
        (folder,) = run()
    as_first_released(folder)
    project.edit(*EDITS["default"])
    assert "N_CTX is 2 there and 3 here" in refusal(run)
    project.edit("mine.py", '"N_CTX": 3', '"N_CTX": 2')
    with monkeypatch.context() as patch:
        forbid_training(patch)
        assert set(run()) == set(run()) == {folder}
    project.edit(*EDITS["loss"])
    assert len(run()) == 2


def test_a_run_with_no_seed_resumes_whatever_its_placeholders(project, monkeypatch):
    first = project.train("{dataset}/{trainer}/{settings}", "SEED", -1)
    forbid_training(monkeypatch)
    assert project.train("{dataset}/{trainer}/{settings}", "SEED", -1) == first
