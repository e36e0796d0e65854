"""Config keys that a trainer or an adapter declares beside itself."""

from dataclasses import dataclass
from typing import Any, ClassVar

from fed.utils.errors import UserError, unknown


@dataclass(frozen=True)
class Option:
    """A default, whose type every value must have, and the values that are allowed."""

    default: Any
    choices: tuple[Any, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    def check(self, key: str, value: Any) -> None:
        if value == self.default:  # which may be a marker outside the range, such as -1
            return
        if self.choices and value not in self.choices:
            raise unknown(f"{key} value", str(value), (str(choice) for choice in self.choices if choice != ""))
        for bound, words, holds in (
            (self.at_least, "at least", lambda bound: value >= bound),
            (self.above, "above", lambda bound: value > bound),
            (self.at_most, "at most", lambda bound: value <= bound),
        ):
            if bound is not None and not holds(bound):
                raise UserError(f"{key} is {value}; it must be {words} {bound}")


class HasOptions:
    """`defaults` become config keys under the name of the class that declares them, as in TRAINER.COOP.N_CTX.

    A subclass that declares `defaults` gets a node of its own, with the inherited keys in it too.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    config_section: ClassVar[str]
    common_options: ClassVar[dict[str, Option]] = {}

    @classmethod
    def config_node(cls) -> str:
        owner = next(base for base in cls.__mro__ if "defaults" in vars(base))
        return f"{cls.config_section}.{(cls if owner is HasOptions else owner).__name__.upper()}"

    @classmethod
    def declared_options(cls) -> dict[str, Option]:
        declared: dict[str, Any] = dict(cls.common_options)
        for base in reversed(cls.__mro__):
            declared |= vars(base).get("defaults", {})
        return {
            f"{cls.config_node()}.{key}": value if isinstance(value, Option) else Option(value)
            for key, value in declared.items()
        }
