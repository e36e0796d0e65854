"""A config key's declaration, and how a trainer, an adapter or a dataset declares its own."""

from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from typing import Any, ClassVar

from fed.utils.errors import UserError, unknown
from fed.utils.limits import MOST_KEY_CHARACTERS, MOST_KEY_ENTRIES, MOST_REAL_NUMBER, MOST_WHOLE_NUMBER, MOST_YAML_DEPTH
from fed.utils.templates import check_templates


class Stage(Enum):
    """The part of a run that reads a key. Runs that agree up to a stage can share its work."""

    ROWS = "choosing the table's rows"
    READING = "reading a user's own folder or table"
    DEALING = "dealing the images to clients"
    TRAINING = "training"
    FINE_TUNING = "fine-tuning"
    ADAPTING = "adapting"
    SCORING = "scoring"


@dataclass(frozen=True)
class Option:
    """One config key. Every value must have the type of the default.

    Args:
        default: its value unless one is set. This one value may lie outside the bounds, as a marker such as -1.
        choices: the only values allowed.
        at_least, above, at_most: bounds on a number. A side with none has the limit that the limits page gives.
        help: what it means, in one Markdown table cell.
        yields_to: another key, by its full name or as a sibling. If the user sets that one, a preset's value for this
            one is dropped, since it would overrule the user's.
        lists_templates: True if it holds a template or a list of them, which is then checked, and may be a YAML list.

    The remaining fields describe the engine's own keys.
    """

    default: Any
    choices: tuple[Any, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    _: KW_ONLY
    help: str = ""
    yields_to: str = ""
    lists_templates: bool = False
    stage: Stage = Stage.TRAINING
    may_change: bool = False  # on resuming, since it moves no result except by rounding
    per_machine: bool = False  # across machines, each site sets its own
    simulation_only: bool = False  # it needs all the data, or an earlier run, in one place
    names_content: bool = False  # it names a file, which a run knows by its content, so the file may move
    in_export: bool = False  # scoring or an adapter reads it, so an exported model keeps it
    for_predict: bool = False  # a prediction may set it
    unrecorded: Any = None  # if a run replaces the default by a definite value: the one that its settings leave out

    def check(self, key: str, value: Any) -> None:
        """Raise UserError unless the value is among the choices and within the bounds."""
        if value == self.default:
            return
        check_size(key, value)
        if self.lists_templates:
            check_templates(key, value)
        if self.choices and value not in self.choices:
            raise unknown(f"{key} value", str(value), (str(choice) for choice in self.choices if choice != ""))
        for bound, words, holds in (
            (self.at_least, "at least", lambda bound: value >= bound),
            (self.above, "above", lambda bound: value > bound),
            (self.at_most, "at most", lambda bound: value <= bound),
        ):
            if bound is not None and not holds(bound):
                raise UserError(f"{key} is {value}; it must be {words} {bound}")
        if isinstance(value, int | float):
            limit = max(abs(self.default), MOST_REAL_NUMBER if isinstance(value, float) else MOST_WHOLE_NUMBER)
            if self.at_most is None and value > limit:
                raise UserError(f"{key} is {value}; it must be at most {limit:,}")
            if self.at_least is None and self.above is None and value < -limit:
                raise UserError(f"{key} is {value}; it must be at least {-limit:,}")

    def yielding_key(self, key: str) -> str:
        """The full name of `yields_to`, where this option is declared as `key`."""
        is_sibling = self.yields_to and "." not in self.yields_to
        return f"{key.rpartition('.')[0]}.{self.yields_to}" if is_sibling else self.yields_to


def check_size(key: str, value: Any) -> None:
    """Raise UserError for a value that is too large to parse, or to quote in a message."""
    level, entries, characters = [value], 0, 0
    for _ in range(MOST_YAML_DEPTH):
        characters += sum(len(part) for part in level if isinstance(part, str | bytes))
        if characters > MOST_KEY_CHARACTERS:
            raise UserError(f"{key} is past the limit of {MOST_KEY_CHARACTERS:,} characters; shorten it")
        if any(isinstance(part, int) and abs(part) > MOST_REAL_NUMBER for part in level):
            raise UserError(f"{key} is past the limit of {MOST_REAL_NUMBER} for any number; lower it")
        lists = [part for part in level if isinstance(part, list | tuple | set | dict)]
        if not lists:
            return
        if (entries := entries + sum(map(len, lists))) > MOST_KEY_ENTRIES:
            raise UserError(f"{key} is past the limit of {MOST_KEY_ENTRIES:,} entries; shorten it")
        level = [entry for part in lists for entry in ((*part, *part.values()) if isinstance(part, dict) else part)]
    raise UserError(f"{key} nests past the limit of {MOST_YAML_DEPTH} levels; flatten it")


class HasOptions:
    """A class whose `defaults` become config keys under its name, as in TRAINER.FEDOTP.EPS.

    Each entry of `defaults` is an `Option` or a plain value. A subclass that declares `defaults` gets a node of its
    own, which also holds the inherited keys.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    config_section: ClassVar[str]  # TRAINER, TTA, SERVER or DATASET
    common_options: ClassVar[dict[str, Option]] = {}  # the keys that every node of the section has

    @classmethod
    def config_node(cls) -> str:
        """The prefix of its keys, such as TRAINER.FEDOTP."""
        owner = next(base for base in cls.__mro__ if "defaults" in vars(base))
        return f"{cls.config_section}.{(cls if owner is HasOptions else owner).__name__.upper()}"

    @classmethod
    def declared_options(cls) -> dict[str, Option]:
        """Its options by full key. One that a subclass declares again keeps the help and `yields_to` that it had."""
        options = dict(cls.common_options)
        for base in reversed(cls.__mro__):
            for key, declared in vars(base).get("defaults", {}).items():
                new = declared if isinstance(declared, Option) else Option(declared)
                old = options.get(key, new)
                options[key] = replace(new, help=new.help or old.help, yields_to=new.yields_to or old.yields_to)
        return {f"{cls.config_node()}.{key}": option for key, option in options.items()}
