"""The pages of docs/reference that are written from the code."""

import re
from importlib.util import module_from_spec, spec_from_file_location

import pytest

from fed.cli.main import COMMANDS, parser_of
from fed.settings.keys import ENGINE_OPTIONS
from fed.utils import limits
from support import ROOT

spec = spec_from_file_location("reference", ROOT / "scripts" / "reference.py")
reference = module_from_spec(spec)
spec.loader.exec_module(reference)


def page(name):
    return (reference.FOLDER / f"{name}.md").read_text("utf-8")


def built_in_options():
    options = dict(ENGINE_OPTIONS)
    for kind in reference.built_in_classes():
        options |= kind.declared_options()
    return options


def test_the_pages_are_current():
    stale = [path.name for path, text in reference.pages().items() if path.read_text("utf-8") != text]
    assert not stale, "run: python scripts/reference.py"


def test_every_built_in_option_has_help():
    assert not [key for key, option in built_in_options().items() if not option.help]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_on_the_page(command):
    section = page("commands").partition(f"## {command}\n")[2].partition("\n## ")[0]
    flags = set(re.findall(r"^  (?:-\w.*, )?(--[\w-]+)", parser_of(command).format_help(), re.MULTILINE))
    flags -= {"--import", "--help"}
    assert section
    assert flags <= set(re.findall(r"--[\w-]+", section))


def test_every_key_is_in_a_table():
    """A method's key may be listed under a class that the method extends, if its default is the same there."""
    shown = dict(re.findall(r"^\| `([^`]+)` \| `?(.*?)`? \|", page("keys") + page("methods"), re.MULTILINE))
    missing = [key for key in ENGINE_OPTIONS if key not in shown]
    for kind in reference.built_in_classes():
        owners = [*(base.__name__.upper() for base in kind.__mro__), "<NAME>"]
        for key, option in kind.declared_options().items():
            section, _, name = key.split(".")
            rows = [row for owner in owners if (row := f"{section}.{owner}.{name}") in shown]
            if not rows or shown[rows[0]] != str(option.default):
                missing.append(key)
    assert not missing


def test_an_inherited_key_is_listed_only_with_another_default():
    rows = [line for line in page("methods").splitlines() if line.startswith("| `TRAINER.FEDCOOP.")]
    assert rows == ["| `TRAINER.FEDCOOP.N_CTX` | `4` | 1 to 1000 | as `TRAINER.COOP.N_CTX` |"]


def test_every_limit_is_on_the_page_with_its_value():
    rows = re.findall(r"^\| (\S+) \|.+`(MOST_\w+)` \|$", page("limits"), re.MULTILINE)
    stated = {name: float(number.replace(",", "")) for number, name in rows}
    assert stated == {name: float(value) for name, value in vars(limits).items() if name.startswith("MOST_")}


def test_every_ctx_init_yields_to_n_ctx():
    lengths = {option.yields_to for key, option in built_in_options().items() if key.endswith(".CTX_INIT")}
    assert lengths == {"N_CTX", "N_CTX_TEXT"}
