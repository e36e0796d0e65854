"""When the scripts install the project. A stand-in for .venv's Python records the calls of pip."""

import shutil
import subprocess

import pytest

from support import ROOT

PYTHON = """#!/bin/sh
[ "$2" != pip ] || echo "$6" >> "$(dirname "$0")/installs"
"""


@pytest.fixture
def installs(tmp_path):
    """Sources the script with these extras in a checkout whose .venv is active, and gives all installs so far."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").write_text("one")
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "pip"):
        (programs / name).write_text(PYTHON)
        (programs / name).chmod(0o755)

    def run(extras=""):
        script = f'set -eu; PATH="$PWD/.venv/bin:$PATH"; EXTRAS={extras}; source scripts/_python.sh'
        subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True, capture_output=True)
        return [line.removeprefix(str(tmp_path)) for line in (programs / "installs").read_text().splitlines()]

    return run


def test_an_existing_environment_is_filled_again_only_after_a_change(installs, tmp_path):
    assert installs("test,lint") == ["[test,lint]"]
    assert installs() == installs("test") == ["[test,lint]"]
    (tmp_path / "pyproject.toml").write_text("another")
    assert installs() == ["[test,lint]", ""]
    assert installs("test") == installs("test") == ["[test,lint]", "", "[test]"]
