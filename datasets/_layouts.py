"""What the levels of a user's folder mean."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fed import UserError
from fed._text import composed
from fed.data._files import find_images, passed_over, visible

from ._class_names import spelling_aside

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str  # as the user spells it
    site: str = ""
    split: str = ""


@dataclass(frozen=True)
class _Placed:
    path: Path
    levels: tuple[str, ...]  # the folders above it, bar its split's
    split: str


def read_folder(root: Path, layout: str) -> list[Entry]:
    """`layout` says whether the first level is "classes" or "sites"; if neither, the folder has to show it."""
    images = find_images(root)
    _mention_empty_folders(root, {folder for path in images for folder in path.parents}, depth=2)
    placed = list(_placed(root, images, (), "", is_settled=bool(layout)))
    has_sites = (layout or _layout_of(root, placed)) == "sites"
    if has_sites and placed and all(len(one.levels) < 2 for one in placed):
        raise UserError(f"{root} has no sites of class folders; a client for each site needs SITE/CLASS/IMAGE")
    entries = []
    for one in placed:
        if len(one.levels) > has_sites:
            entries.append(Entry(one.path, one.levels[has_sites], one.levels[0] if has_sites else "", one.split))
        else:
            passed_over(one.path, "which is in no class folder")
    return entries


def _placed(
    folder: Path, images: Sequence[Path], levels: tuple[str, ...], split: str, is_settled: bool
) -> Iterator[_Placed]:
    below, depth = defaultdict(list), len(folder.parts)
    for path in images:
        if len(path.parts) == depth + 1:
            yield _Placed(path, levels, split)
        else:
            below[path.parts[depth]].append(path)
    nested = {name for name, paths in below.items() if any(len(path.parts) > depth + 2 for path in paths)}
    are_splits = not split and _are_splits(folder, list(below), nested, bool(levels), is_settled)
    for name, paths in below.items():
        inner = (levels, SPLITS[name.lower()]) if are_splits else ((*levels, composed(name)), split)
        yield from _placed(folder / name, paths, *inner, is_settled)


def _are_splits(folder: Path, names: list[str], nested: set[str], is_inner: bool, is_settled: bool) -> bool:
    """A class may be called "train", so the name alone does not make a split."""
    like_splits = [name for name in names if name.lower() in SPLITS]
    sure = [name for name in like_splits if name in nested]
    if not sure:
        return is_inner and len(like_splits) == len(names) > 1  # as in CLASS/train/IMAGE
    stray = [name for name in names if name not in sure]
    if stray and not (is_settled and len(like_splits) == 1):
        raise UserError(
            f"{folder / stray[0]} holds images, but is no split of class folders like {sure[0]}/ beside it; "
            "sort them into train/, val/ or test/ by class, or move the folder away. "
            f"If {sure[0]}/ is no split, set DATASET.LAYOUT"
        )
    return not stray


def _layout_of(root: Path, placed: Sequence[_Placed]) -> str:
    """Two levels are sites and classes where every first folder has them, and some second name recurs."""
    deep = [one for one in placed if len(one.levels) > 1]
    if not deep:
        return "classes"
    pairs = {(one.levels[0], spelling_aside(one.levels[1])) for one in deep}
    is_everywhere = {first for first, _ in pairs} == {one.levels[0] for one in placed if one.levels}
    recurs = max(Counter(second for _, second in pairs).values()) > 1
    if is_everywhere and recurs and all(len(one.levels) == 2 for one in deep):
        return "sites"
    first, second, *_ = max(deep, key=lambda one: len(one.levels)).levels
    raise UserError(
        f"the layout of {root} is ambiguous; set DATASET.LAYOUT sites if {first!r} is a site and {second!r} a class, "
        f"or DATASET.LAYOUT classes if {first!r} is a class"
    )


def _mention_empty_folders(folder: Path, with_images: set[Path], depth: int) -> None:
    for path in filter(Path.is_dir, visible(folder)):
        if path not in with_images:
            passed_over(path, "which holds no image")
        elif depth:
            _mention_empty_folders(path, with_images, depth - 1)
