"""Turns the labels that a user wrote into class numbers and the names that CLIP reads."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from fed.utils.text import a_few, composed

log = logging.getLogger(__name__)


def spelling_key(name: str) -> str:
    """A key that is equal for names that differ only in case, spaces, underscores or Unicode form."""
    return re.sub(r"[\s_]", "", composed(name.casefold()))


def name_classes(uses: Counter[str], table: Mapping[str, str]) -> tuple[dict[str, int], list[str]]:
    """Number the classes, merging labels that are spellings of one name, and warn of likely mistakes.

    A class takes its most used spelling, and the classes are sorted by that spelling.

    Args:
        uses: how often each label is used.
        table: the user's class name for each label, from DATASET.CLASS_NAMES. May be empty.

    Returns:
        Each label's class number, and the class names in order of number.
    """
    loose_table = {spelling_key(label): words for label, words in table.items()}
    words = {label: table.get(label) or loose_table.get(spelling_key(label)) or label for label in uses}
    spellings = defaultdict(list)
    for label in sorted(uses, key=lambda label: (-uses[label], label)):
        spellings[spelling_key(words[label])].append(label)
    classes = sorted(spellings.values())
    for usual, *others in classes:
        if any(spelling_key(other) != spelling_key(usual) for other in others):
            log.warning(f"DATASET.CLASS_NAMES makes one class, {words[usual]!r}, of {a_few([usual, *others])}.")
        elif others:
            log.warning(f"The class {usual!r} is also spelt {', '.join(map(repr, others))}; they are taken as one.")
    names = [words[usual] for usual, *_ in classes]
    if table and (absent := sorted(label for label in uses if spelling_key(label) not in loose_table)):
        log.warning(f"DATASET.CLASS_NAMES lacks {a_few(absent)}; CLIP reads those as they are.")
    found = set(map(spelling_key, uses))
    if unused := [label for label in table if spelling_key(label) not in found]:
        log.warning(f"DATASET.CLASS_NAMES has {a_few(unused)}, which the data has not.")
    if names and all(re.fullmatch(r"\w?[\d\W_]+", name) for name in names):
        log.warning("The class names are numbers or codes, which tell CLIP nothing; give words in DATASET.CLASS_NAMES.")
    return {label: number for number, labels in enumerate(classes) for label in labels}, names
