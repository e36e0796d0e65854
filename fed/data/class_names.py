"""Turns the labels that a user wrote into class numbers and the names that CLIP reads."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from fed.utils.text import a_few

log = logging.getLogger(__name__)


def spelling_key(name: str) -> str:
    """A key that is equal for names that differ only in case, spaces, underscores, a final stop or Unicode form.

    Invisible characters do not count. Numbers stay apart, so part_1_12 is not part_11_2.
    """
    visible = "".join(one for one in name if one.isprintable() or one.isspace())
    words = unicodedata.normalize("NFKC", visible.casefold()).rstrip(" .,;:") or name
    return re.sub(r"[\s_]", "", re.sub(r"(?<=\d)[\s_]+(?=\d)", "/", words))


def numbering(names: Sequence[str]) -> Callable[[str], int | None]:
    """A function from a class's name to its place among `names`, or None. The same spelling wins over a like one."""
    exact = {name.replace("_", " "): number for number, name in enumerate(names)}
    keys = Counter(map(spelling_key, names))
    loose = {spelling_key(name): number for number, name in enumerate(names) if keys[spelling_key(name)] == 1}
    return lambda name: exact.get(name.replace("_", " "), loose.get(spelling_key(name)))


def name_classes(
    places: Collection[tuple[object, str]], table: Mapping[str, str], are_folders: bool = True
) -> tuple[dict[str, int], list[str]]:
    """Number the classes, merging labels that are spellings of one name, and warn of likely mistakes.

    A class takes the spelling that most places use, and the classes are sorted by that spelling.

    Args:
        places: each place, such as a site, with each label that it uses.
        table: the user's class name for each label, from DATASET.CLASS_NAMES. May be empty.
        are_folders: whether labels that lie side by side in one place are meant as different classes. In a table they
            are taken for slips of typing.

    Returns:
        Each label's class number, and the class names in order of number.
    """
    uses, beside = Counter(label for _, label in places), Counter((at, spelling_key(label)) for at, label in places)
    apart = {key for (_, key), count in beside.items() if count > 1 and are_folders}
    loose_table = {spelling_key(label): words for label, words in table.items() if spelling_key(label) not in apart}
    given = {label: table.get(label) or loose_table.get(spelling_key(label)) for label in uses}
    words = {label: given[label] or label for label in uses}
    spellings = defaultdict(list)
    for label in sorted(uses, key=lambda label: (-uses[label], label)):
        key = spelling_key(words[label])
        spellings[key, words[label] if key in apart and not given[label] else ""].append(label)
    classes = sorted(spellings.values())
    for key in sorted(apart):
        if len(alike := [labels[0] for (of, _), labels in spellings.items() if of == key]) > 1:
            log.warning(
                f"The folders {a_few(alike)} lie side by side, so they stay different classes, which CLIP can hardly "
                "tell apart. Merge them, or give each its own words in DATASET.CLASS_NAMES."
            )
    for usual, *others in classes:
        if any(spelling_key(other) != spelling_key(usual) for other in others):
            log.warning(f"DATASET.CLASS_NAMES makes one class, {words[usual]!r}, of {a_few([usual, *others])}.")
        elif others:
            log.warning(f"The class {usual!r} is also spelt {', '.join(map(repr, others))}; they are taken as one.")
    names = [words[usual] for usual, *_ in classes]
    if table and (absent := sorted(label for label in uses if not given[label])):
        log.warning(f"DATASET.CLASS_NAMES lacks {a_few(absent)}; CLIP reads those as they are.")
    found = set(map(spelling_key, uses))
    if unused := [label for label in table if spelling_key(label) not in found]:
        log.warning(f"DATASET.CLASS_NAMES has {a_few(unused)}, which the data has not.")
    if names and all(re.fullmatch(r"\w?[\d\W_]+", name) for name in names):
        log.warning("The class names are numbers or codes, which tell CLIP nothing; give words in DATASET.CLASS_NAMES.")
    return {label: number for number, labels in enumerate(classes) for label in labels}, names
