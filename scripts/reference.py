"""Writes the pages of docs/reference that come from the code: python scripts/reference.py

The Python reference is not among them. MkDocs builds that from the docstrings.
"""

import argparse
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Any

from fed import ADAPTER_REGISTRY, DATASET_REGISTRY, SERVER_REGISTRY, TRAINER_REGISTRY, Option
from fed.cli.main import COMMANDS, parser_of
from fed.datasets.reading.domain_layouts import Folders
from fed.datasets.reading.domain_record import DomainRecord
from fed.datasets.reading.record import Record
from fed.settings.config import presets
from fed.settings.dataset_names import shipped_stems
from fed.settings.keys import ENGINE_OPTIONS, engine_keys
from fed.settings.options import HasOptions
from fed.settings.registry import REGISTRIES
from fed.settings.yaml_files import load_yaml, shipped
from fed.utils import limits

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "reference"
_NOTICE = "<!-- Written by scripts/reference.py. Edit the code that it comes from, and run that script. -->"
_KEY_SECTIONS = {
    "Data": ("DATASET.", "INPUT.", "DATALOADER."),
    "Optimiser": ("OPTIM.",),
    "Federation": ("FED.", "BRFL."),
}

Page = Iterator[str]  # its headings, paragraphs and tables


def built_in_classes() -> list[type[HasOptions]]:
    """The classes of this project, without any that a user's package has registered."""
    classes = [registry.get(name) for registry in REGISTRIES for name in registry.registered_names()]
    return [kind for kind in classes if kind.__module__.startswith("fed.")]


def options_to_list() -> dict[str, Option]:
    """The options that need a row, by key. An inherited key needs one only if the subclass changes it."""
    options, ours = dict(ENGINE_OPTIONS), built_in_classes()
    for kind in ours:
        options |= {f"{kind.config_section}.<NAME>.{name}": option for name, option in kind.common_options.items()}
        node, declared = kind.config_node(), kind.declared_options()
        for key, option in declared.items():  # those that only an unregistered base class declares
            name = key.rpartition(".")[2]
            owners = [base for base in kind.__mro__ if name in vars(base).get("defaults", {})]
            if owners and set(owners).isdisjoint(ours):
                options[f"{kind.config_section}.<NAME>.{name}"] = option
        for name in vars(kind).get("defaults", {}):
            key = f"{node}.{name}"
            parent = next((base for base in kind.__mro__[1:] if name in vars(base).get("defaults", {})), None)
            if parent is None:
                options[key] = declared[key]
                continue
            parent_key = f"{parent.config_node()}.{name}"
            inherited = parent.declared_options()[parent_key]
            if declared[key].help != inherited.help:
                options[key] = declared[key]
            elif declared[key] != inherited:
                options[key] = replace(declared[key], help=f"as `{parent_key}`")
    return options


def key_table(options: dict[str, Option]) -> str:
    rows = [(_code(key), _code(one.default), allowed_values(one), one.help) for key, one in options.items()]
    return _table(("Key", "Default", "Allowed", "Meaning"), rows)


def allowed_values(option: Option) -> str:
    """Its choices or bounds in words; empty if any value of the default's type will do."""
    if option.choices:
        return _listed(choice for choice in option.choices if choice != "")
    if option.at_least is not None and option.at_most is not None:
        return f"{option.at_least} to {option.at_most}"
    bounds = {"≥": option.at_least, ">": option.above, "≤": option.at_most}
    return ", ".join(f"{sign} {bound}" for sign, bound in bounds.items() if bound is not None)


def keys_page() -> Page:
    yield "# Config keys"
    yield "[Settings](configuration.md) says how to set them. Each [method](reference/methods.md) has keys of its own."
    others = ENGINE_OPTIONS | {key: one for key, one in options_to_list().items() if "<NAME>" in key}
    sections = {
        heading: {key: others.pop(key) for key in list(others) if key.startswith(prefixes)}
        for heading, prefixes in _KEY_SECTIONS.items()
    }
    for heading, options in ({"The run": others} | sections).items():
        yield from (f"## {heading}", key_table(options))
    places = {
        "may change when a run is resumed": "may_change",
        "each site sets for itself, [across machines](several-machines.md)": "per_machine",
        "work only in a simulation": "simulation_only",
        "`predict --set` takes, besides an adapter's": "for_predict",
    }
    rows = [(place, _listed(engine_keys(attrgetter(field)))) for place, field in places.items()]
    yield from ("## Where a key may be set", _table(("Keys that", "Are"), rows))


def methods_page() -> Page:
    yield "# All methods"
    yield (
        "A method also has the keys of the one that it extends, under its own name, as in `TRAINER.PROMPTFL.N_CTX`. "
        "An inherited key is repeated here only if its default differs."
    )
    options = options_to_list()
    for heading, registry in (
        ("Trainers", TRAINER_REGISTRY),
        ("Adapters", ADAPTER_REGISTRY),
        ("Server rules", SERVER_REGISTRY),
    ):
        yield f"## {heading}"
        ours = sorted((kind for kind in built_in_classes() if registry.accepts(kind)), key=_place_in_source)
        for module, kinds in groupby(ours, inspect.getmodule):
            citation = _described(module).partition("\n\n")[0]
            for number, kind in enumerate(kinds):
                is_namesake = registry is ADAPTER_REGISTRY and kind.__name__ in TRAINER_REGISTRY.registered_names()
                yield f"### {kind.__name__}{' (adapter)' * is_namesake}"
                yield from [citation] if re.search(r"et al\.| 20\d\d", citation) and not number else []
                yield _described(kind)
                if registry is TRAINER_REGISTRY and (stems := presets(kind)):
                    yield f"Presets: {_listed(sorted(stems))}."
                if own := {key: one for key, one in options.items() if key.startswith(f"{kind.config_node()}.")}:
                    yield key_table(own)


def commands_page() -> Page:
    yield "# Commands"
    yield "`fedprompt COMMAND --help` prints the same. Each takes `--import FILE`, for [your own code](extending.md)."
    for command in COMMANDS:
        parser = parser_of(command)
        yield from (f"## {command}", str(parser.description))
        actions = [one for one in vars(parser)["_actions"] if one.dest not in ("help", "modules")]
        if rows := [(_code(_usage(one)), one.help % vars(one)) for one in actions]:
            yield _table(("Argument", "Meaning"), rows)


def datasets_page() -> Page:
    yield "# All datasets"
    yield "`--dataset` takes either name. Paths start at the [data folder](datasets.md#published-datasets)."
    kinds: list[Any] = [kind for kind in built_in_classes() if DATASET_REGISTRY.accepts(kind)]
    stems = shipped_stems()
    for kind in sorted(kinds, key=_place_in_source):
        yield from (f"## {stems.get(kind.__name__, kind.__name__)}", _described(kind))
        yield "\n".join(f"- {name}: {fact}" for name, fact in _facts(kind).items() if fact)


def grids_page() -> Page:
    yield "# Shipped grids"
    yield "`fedprompt benchmark NAME` [runs one](benchmarks.md). Their files are in `configs/benchmarks`."
    rows = []
    for stem, path in sorted(shipped("benchmarks").items()):
        comments = takewhile(lambda line: line.startswith("# "), path.read_text("utf-8").splitlines())
        rows.append((_code(stem), " ".join([f"{load_yaml(path)['title']}.", *(line[2:] for line in comments)])))
    yield _table(("Name", "What it runs"), rows)


def limits_page() -> Page:
    yield "# Limits on input"
    yield (
        "Input past a limit is refused with one line that names it. A folder's files are counted as they are listed, "
        "so that refusal takes as long as the listing. A run may use up its memory below these limits."
    )
    for heading, lines in re.findall(r"^# (.+)\.\n((?:MOST_.+\n)+)", inspect.getsource(limits), re.MULTILINE):
        found = re.findall(r"(\w+) = .+?  # (.+)", lines)
        rows = [(f"{getattr(limits, name):,}", meaning, _code(name)) for name, meaning in found]
        yield from (f"## {heading}", _table(("At most", "Of", "In `fed/utils/limits.py`"), rows))


def pages() -> dict[Path, str]:
    """The text of each page. Links are written from docs/, and are changed here to start one folder below it."""
    texts = {}
    for page in (keys_page, methods_page, commands_page, datasets_page, grids_page, limits_page):
        text = re.sub(r"\]\((?=[\w/-]+\.md)", "](../", "\n\n".join([_NOTICE, *page()]))
        texts[FOLDER / f"{page.__name__.removesuffix('_page')}.md"] = f"{text}\n"
    return texts


def _facts(kind: Any) -> dict[str, str]:
    facts = {"Registered as": _code(kind.__name__), "Template": _code(kind.template)}
    facts |= {"Domains": _listed(kind.site_of_domain), "Other names for domains": _listed(kind.other_domain_names)}
    if issubclass(kind, DomainRecord):
        for layout in kind.layouts:
            places = list(layout.sides.values())
            if isinstance(layout, Folders):
                places = [f"{place}/CLASS" for place in places]
            else:
                places.append(str(PurePosixPath(getattr(layout, "images", ""), "{}/CLASS")))
            places = [place.format("DOMAIN") for place in places]
            renamed = f", where the domains are {_listed(layout.domains)}" if layout.domains else ""
            facts[f"{layout.author}'s layout in {_code(layout.folder)}"] = _listed(places) + renamed
    elif issubclass(kind, Record):
        facts["Images"] = _code(f"{kind.folder}/{kind.image_dir}")
        facts["CoOp's split file"] = _code(getattr(kind, "split_file", ""))
    if issubclass(kind, Record):
        facts["Download"] = "automatic" if kind.downloadable else "by hand; `fedprompt data download` says from where"
    return facts


def _usage(action: argparse.Action) -> str:
    value = action.metavar or (f"{{{','.join(action.choices)}}}" if action.choices else action.dest.upper())
    value = " ".join(value) if isinstance(value, tuple) else value
    return " ".join(filter(None, [", ".join(action.option_strings), value if action.nargs != 0 else ""]))


def _place_in_source(kind: type) -> tuple[str, int]:
    return kind.__module__, inspect.getsourcelines(kind)[1]


def _described(source: object) -> str:
    return inspect.getdoc(source) or ""


def _code(value: object) -> str:
    return "" if value == "" else f"`{value}`"


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(_code, values))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")
