"""The rules of the layout that ruff and import-linter cannot check."""

import ast
import importlib
import os
import re
import subprocess
import sys
from pkgutil import resolve_name

import pytest
import torch

import fed
from fed.testing.tiny import make_deployed
from support import ROOT

TREES = {
    file.relative_to(ROOT): ast.parse(file.read_text("utf-8"))
    for folder in ("fed", "trainers", "datasets", "examples")
    for file in sorted((ROOT / folder).rglob("*.py"))
}
PACKAGES = {file.parent.name for file in ROOT.glob("fed/*/__init__.py")}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def imports(tree):
    """The dotted name of each thing that is imported from fed, as a list."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("fed.")):
            yield from ([*(node.module or "").split("."), alias.name] for alias in node.names)


def test_packages_import_only_the_modules_that_others_offer():
    used = {
        (str(file), name[1], name[2])
        for file, tree in TREES.items()
        for name in imports(tree)
        if name[0] == "fed" and name[1] in PACKAGES and file.parts[:2] != ("fed", name[1])
    }
    assert used
    assert not {one for one in used if one[2] not in importlib.import_module(f"fed.{one[1]}").__all__}


def test_no_file_imports_or_inherits_a_private_name():
    strangers = set()
    for file, tree in TREES.items():
        nodes = list(ast.walk(tree))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        on_self = [
            node
            for node in nodes
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()")
        ]
        own |= {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
        read = {node.attr for node in on_self} - own | {part for name in imports(tree) for part in name}
        strangers |= {(str(file), name) for name in read if is_private(name)}
    assert not strangers


METHODS = {file: tree for file, tree in TREES.items() if file.parts[0] in ("trainers", "examples")}


def test_methods_import_only_public_names_and_hold_no_generator():
    for file, tree in METHODS.items():
        for node in ast.walk(tree):
            assert not isinstance(node, ast.Yield | ast.YieldFrom), file
            if isinstance(node, ast.Import):
                assert not [alias for alias in node.names if alias.name.startswith("fed.")], file
            elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "fed":
                is_a_siblings = node.module.startswith("fed.trainers.") and file.parts[0] == "trainers"
                public = {"fed": fed.__all__, "fed.testing": ["TestContract"]}.get(node.module, ())
                assert is_a_siblings or all(alias.name in public for alias in node.names), (file, node.module)


def test_methods_use_only_the_members_that_the_docs_show(clip):
    given = [clip, clip.text, clip.image, fed.Trainer(clip, None), fed.Stream([], None, 0, 1), make_deployed(clip)]
    given += [fed.Server, fed.Adapter, fed.Tuner, fed.Batch, fed.Prompt, fed.Upload, fed.Classes]
    members = {name for one in given for name in (*dir(one), *getattr(one, "__annotations__", ()))}
    members -= {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(tuple)}
    used = set()
    for node in (node for tree in METHODS.values() for node in ast.walk(tree)):
        used |= {node.attr} if isinstance(node, ast.Attribute) else set()
        for line in node.body if isinstance(node, ast.ClassDef) else ():
            used |= {line.name} if isinstance(line, ast.FunctionDef) else set()
            used |= {target.id for target in getattr(line, "targets", ())}
    page = (ROOT / "docs/reference/hooks.md").read_text("utf-8")
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"members: \[(.*?)\]", page, re.DOTALL))))
    for path in re.findall(r"^::: (.+)", page, re.MULTILINE):
        docstring = resolve_name(path).__doc__
        shown |= {*re.findall(r"^ +(\w+):", docstring, re.MULTILINE), *re.findall(r"`(\w+)", docstring)}
    assert {"own_learning_rates", "once_per_image", "memory"} <= used & members
    assert not {name for name in used & members - shown if not is_private(name)}


def test_every_public_name_loads_and_has_a_docstring():
    assert {"Trainer", "Predictor", "TRAINER_REGISTRY"} <= set(fed.__all__)
    for name in fed.__all__:
        assert getattr(fed, name).__doc__, name
        assert not getattr(fed, name).__doc__.startswith(f"{name}("), name  # which a dataclass makes up


@pytest.mark.parametrize(
    ("words", "status", "shown"),
    [
        (["--help"], 0, "usage: fedprompt COMMAND"),
        (["train", "--sede", "1"], 2, "unrecognized arguments: --sede"),
        (["report", "tests/fixtures/format-1/run"], 0, "PromptFL+FT"),
    ],
)
def test_commands_that_need_no_torch_do_not_load_it(words, status, shown):
    program = "import sys; sys.modules['torch'] = None; from fed.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert shown in done.stdout + done.stderr


@pytest.mark.parametrize(("chosen", "in_force"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")])
def test_idle_threads_sleep_unless_the_user_says_otherwise(chosen, in_force):
    program = "import os; from fed.cli.main import main; main([]); print(os.environ['OMP_WAIT_POLICY'])"
    others = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=others | chosen, text=True)
    assert printed.splitlines()[-1] == in_force
