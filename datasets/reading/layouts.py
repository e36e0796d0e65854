"""What the levels of a user's folder mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fed import UserError
from fed.data.class_names import spelling_aside
from fed.data.files import find_images, passed_over, visible_folders
from fed.utils.text import composed

_SPLITS = {"train": "train(ing)?", "val": "val(id(ation)?)?|eval", "test": "test(ing)?"}
_MOST_LOOSE = 0.1  # of a folder of sites' images, such as logos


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
    # Tuples first, since making and hashing a Path for each image is slow.
    image_folders = {Path(*parts) for parts in {path.parts[:-1] for path in images}}
    _mention_empty_folders(root, image_folders.union(*(folder.parents for folder in image_folders)), depth=2)
    placed = list(_Levels(image_folders, root, bool(layout)).placed(root, images))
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


def split_named(name: str) -> str:
    ending = r"([ _-]?(set|data|images))?"
    return next((split for split, word in _SPLITS.items() if re.fullmatch(f"({word}){ending}", name.lower())), "")


class _Levels:
    """Takes the split out of each path. A class may be called "train", so the name alone does not make a split."""

    def __init__(self, image_folders: set[Path], root: Path, is_settled: bool) -> None:
        self._is_settled = is_settled
        last = Counter(folder.parent for folder in image_folders if split_named(folder.name))
        # As in CLASS/train/IMAGE beside CLASS/test/IMAGE. One such class settles that level for all.
        self._depths_of_splits = {len(above.parts) for above, count in last.items() if count > 1 and above != root}

    def placed(
        self, folder: Path, images: Sequence[Path], levels: tuple[str, ...] = (), split: str = ""
    ) -> Iterator[_Placed]:
        below, depth = defaultdict(list), len(folder.parts)
        for path in images:
            if len(path.parts) == depth + 1:
                yield _Placed(path, levels, split)
            else:
                below[path.parts[depth]].append(path)
        are_splits = not split and self._are_splits(folder, below)
        for name, paths in below.items():
            inner = (levels, split_named(name)) if are_splits else ((*levels, composed(name)), split)
            yield from self.placed(folder / name, paths, *inner)

    def _are_splits(self, folder: Path, below: Mapping[str, Sequence[Path]]) -> bool:
        named, depth = list(filter(split_named, below)), len(folder.parts)
        is_known = depth in self._depths_of_splits
        sure = [name for name in named if is_known or any(len(path.parts) > depth + 2 for path in below[name])]
        if not (sure and (stray := [name for name in below if name not in sure])):
            return bool(sure)
        may_be_a_class = not is_known and list(map(str.lower, named)) == ["train"]
        if may_be_a_class and self._is_settled:
            return False
        raise UserError(
            f"{folder / stray[0]} holds images, but is no split of class folders like {sure[0]}/ beside it; "
            "sort them into train/, val/ or test/, or move the folder away"
            + f". If {sure[0]}/ is itself a class or a site, set DATASET.LAYOUT"
            * may_be_a_class
        )


def _layout_of(root: Path, placed: Sequence[_Placed]) -> str:
    """Two levels are sites and classes where every first folder has them, and some second name recurs."""
    deep = [one for one in placed if len(one.levels) > 1]
    if not deep:
        return "classes"
    pairs = {(one.levels[0], spelling_aside(one.levels[1])) for one in deep}
    firsts = {first for first, _ in pairs}
    if like_splits := [first for first in sorted(firsts) if any(map(split_named, re.split(r"[\W_\d]", first)))]:
        raise UserError(
            f"the layout of {root} is ambiguous; if {like_splits[0]!r} is a split, name it train, val or test, "
            "and otherwise set DATASET.LAYOUT to sites or classes, whichever it is one of"
        )
    loose = [one.levels[0] for one in placed if len(one.levels) == 1]
    is_everywhere = firsts.issuperset(loose) and len(loose) <= _MOST_LOOSE * len(placed)
    recurs = max(Counter(second for _, second in pairs).values()) > 1
    if is_everywhere and recurs and all(len(one.levels) == 2 for one in deep):
        return "sites"
    first, second, *_ = max(deep, key=lambda one: len(one.levels)).levels
    raise UserError(
        f"the layout of {root} is ambiguous; set DATASET.LAYOUT sites if {first!r} is a site and {second!r} a class, "
        f"or DATASET.LAYOUT classes if {first!r} is a class"
    )


def _mention_empty_folders(folder: Path, with_images: set[Path], depth: int) -> None:
    for path in visible_folders(folder):
        if path not in with_images:
            passed_over(path, "which holds no image")
        elif depth:
            _mention_empty_folders(path, with_images, depth - 1)
