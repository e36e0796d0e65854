"""Everything that a run can be made of, each with a line on it."""

import inspect
from collections.abc import Iterator

from tabulate import tabulate

from fed.data.partitions import PARTITIONS
from fed.settings.config import presets
from fed.settings.dataset_names import shipped_stems
from fed.settings.registry import ADAPTER_REGISTRY, DATASET_REGISTRY, SERVER_REGISTRY, TRAINER_REGISTRY
from fed.settings.yaml_files import load_yaml, shipped


def catalogue() -> Iterator[str]:
    """A table for each kind of thing."""
    stems = shipped_stems()
    sections = {
        "Trainers": TRAINER_REGISTRY,
        "Adapters": ADAPTER_REGISTRY,
        "Server rules": SERVER_REGISTRY,
        "Datasets": DATASET_REGISTRY,
    }
    for heading, registry in sections.items():
        summaries = {stems.get(name, name): _summary(registry.get(name)) for name in registry.registered_names()}
        yield _table(heading, summaries)
    yield from (f"{stem} stands for {listed}." for listed, stem in stems.items() if "," in listed)
    yield _table("Partitions", {name: _summary(partition) for name, partition in PARTITIONS.items()})
    yield _table("Benchmarks", {stem: load_yaml(path)["title"] for stem, path in shipped("benchmarks").items()})
    files = {
        f"{name} {stem}": str(path)
        for name in TRAINER_REGISTRY.registered_names()
        for stem, path in presets(TRAINER_REGISTRY.get(name)).items()
    }
    yield _table("Presets", files)


def _summary(described: object) -> str:
    return (inspect.getdoc(described) or "").partition("\n")[0]


def _table(heading: str, lines: dict[str, str]) -> str:
    return tabulate(lines.items(), [heading, ""], disable_numparse=True)
