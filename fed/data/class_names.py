"""From the labels that a user wrote to the words that CLIP reads."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from fed.utils.text import a_few, composed

log = logging.getLogger(__name__)


def spelling_aside(name: str) -> str:
    return re.sub(r"[\s_]", "", composed(name.casefold()))


def name_classes(uses: Counter[str], table: Mapping[str, str]) -> tuple[dict[str, int], list[str]]:
    """Each label's number, and the words for each number. A class takes its most used spelling, and sorts by that."""
    loosely = {spelling_aside(label): words for label, words in table.items()}
    words = {label: table.get(label) or loosely.get(spelling_aside(label)) or label for label in uses}
    alike = defaultdict(list)
    for label in sorted(uses, key=lambda label: (-uses[label], label)):
        alike[spelling_aside(words[label])].append(label)
    classes = sorted(alike.values())
    for usual, *others in classes:
        if any(spelling_aside(other) != spelling_aside(usual) for other in others):
            log.warning(f"DATASET.CLASS_NAMES makes one class, {words[usual]!r}, of {a_few([usual, *others])}.")
        elif others:
            log.warning(f"The class {usual!r} is also spelt {', '.join(map(repr, others))}; they are taken as one.")
    names = [words[usual] for usual, *_ in classes]
    if table and (absent := sorted(label for label in uses if spelling_aside(label) not in loosely)):
        log.warning(f"DATASET.CLASS_NAMES lacks {a_few(absent)}; CLIP reads those as they are.")
    found = set(map(spelling_aside, uses))
    if unused := [label for label in table if spelling_aside(label) not in found]:
        log.warning(f"DATASET.CLASS_NAMES has {a_few(unused)}, which the data has not.")
    if names and all(re.fullmatch(r"\w?[\d\W_]+", name) for name in names):
        log.warning("The class names are numbers or codes, which tell CLIP nothing; give words in DATASET.CLASS_NAMES.")
    return {label: number for number, labels in enumerate(classes) for label in labels}, names
