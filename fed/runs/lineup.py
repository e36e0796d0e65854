"""Which trainers a config runs, and in which mode. None of this needs data or weights."""

from collections.abc import Iterable

from yacs.config import CfgNode

from fed.evaluation.protocols import CLIENTS_WITH_OWN_CLASSES, check_protocol
from fed.settings.dataset_names import count_datasets
from fed.settings.registry import TRAINER_REGISTRY
from fed.settings.values import names, node
from fed.utils.errors import UserError


def trainer_names(cfg: CfgNode) -> list[str]:
    """The trainers of the table. Of several that train alike, such as COTE and PromptFL, the named one is kept."""
    by_training: dict[str, str] = {}
    for name in names(cfg.TRAINER.ROWS) or [cfg.TRAINER.NAME]:
        trained = TRAINER_REGISTRY.get(name).trains_as or name
        if by_training.get(trained) != cfg.TRAINER.NAME:
            by_training[trained] = name
    return list(by_training.values())


def usual_mode(cfg: CfgNode, name: str) -> str:
    """The trainer's mode under this protocol, if FED.MODE is not set."""
    mode = TRAINER_REGISTRY.get(name).mode
    return "local" if mode == "centralised" and cfg.PROTOCOL in CLIENTS_WITH_OWN_CLASSES else mode


def mode_of(cfg: CfgNode, name: str) -> str:
    """How the trainer `name` trains: "federated", "local" or "centralised". FED.MODE overrides its usual mode."""
    return cfg.FED.MODE or usual_mode(cfg, name)


def check_config(cfg: CfgNode) -> None:
    """Refuse whatever can be refused before any data or weights are read."""
    check_protocol(cfg, count_datasets(cfg.DATASET.NAME))
    check_adapters(cfg)


def check_adapters(cfg: CfgNode) -> None:
    """Refuse a trainer that the adapters cannot follow."""
    name, adapters = cfg.TRAINER.NAME, names(cfg.TTA.METHODS)
    kind = TRAINER_REGISTRY.get(name)
    if adapters and name in trainer_names(cfg) and not kind.offers_prompt(node(cfg, kind.config_node())):
        raise no_prompt_error(name, adapters)


def no_prompt_error(trainer: str, adapters: Iterable[str]) -> UserError:
    """The error to raise when test-time adapters follow a trainer that has no single prompt for them to adapt."""
    return UserError(
        f"{trainer} has no single prompt for {', '.join(adapters)} to start from; "
        "set TTA.METHODS to '', or use a trainer that has one"
    )
