"""The papers' own figures, from configs/published/. They apply only to a run with the paper's backbone and data."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from fed._keys import all_options
from fed._yaml import load_yaml, shipped
from fed.report._collect import Run


@dataclass(frozen=True)
class Published:
    source: str
    figures: dict[str, float]  # by column
    within: float | None  # for figures that a sound set-up reproduces: how closely


def published(run: Run, dataset: str) -> Published | None:
    """For the run as a whole if `dataset` is its title, or else for that one of its datasets."""
    values = {key: option.default for key, option in all_options().items()} | run.settings
    sizes = run.results["test_images"]
    if "ImageFolder" in values["DATASET.NAME"].split(","):  # whatever it is called, and however large
        return None
    for paper in _papers():
        is_whole = all(paper["test_images"].get(title) == size for title, size in sizes.items())
        is_split = run.results["official_split"] or run.results["protocol"] == "BRFL"
        if not (is_whole and is_split and run.results["openai_model"] == paper["backbone"]):
            continue
        for entry in paper["figures"]:
            wanted = paper["settings"] | entry.get("settings", {})
            is_alike = all(values.get(key) == value for key, value in wanted.items())
            trained_on = set(run.results["dataset"].split("+"))
            if entry["row"] != run.row or not is_alike or trained_on != set(paper.get("trained_on", trained_on)):
                continue
            scope = "all" if "trained_on" in paper and dataset == run.results["dataset"] else dataset
            if figures := entry.get(scope):
                return Published(paper["source"], figures, paper.get("within"))
    return None


@cache
def _papers() -> list[dict[str, Any]]:
    return [load_yaml(path) for path in shipped("published").values()]
