"""Which trainers and adapters a config runs, in which mode and for how long. None of this needs data or weights."""

from yacs.config import CfgNode

from fed.evaluation.protocols import CLIENTS_WITH_OWN_CLASSES, check_protocol
from fed.federation.checks import overrides
from fed.federation.trainer import Trainer
from fed.settings.dataset_names import count_datasets
from fed.settings.options import HasOptions
from fed.settings.registry import ADAPTER_REGISTRY, TRAINER_REGISTRY
from fed.settings.stages import code_key
from fed.settings.values import Values, names, node
from fed.testtime.hook import Hook
from fed.utils.code import code_hash
from fed.utils.errors import unknown

_MODES = "federated", "local", "centralised"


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
    if (mode := TRAINER_REGISTRY.get(name).mode) not in _MODES:
        raise unknown(f"{name}.mode", str(mode), _MODES)
    return "local" if mode == "centralised" and cfg.PROTOCOL in CLIENTS_WITH_OWN_CLASSES else mode


def mode_of(cfg: CfgNode, name: str) -> str:
    """How the trainer `name` trains: "federated", "local" or "centralised". FED.MODE overrides its usual mode."""
    return cfg.FED.MODE or usual_mode(cfg, name)


def usual_rounds(cfg: CfgNode, name: str) -> int:
    """The trainer's rounds, or its epochs if it is centralised, before any cap of its own."""
    kind = TRAINER_REGISTRY.get(name)
    if overrides(kind, Trainer, "summarise"):
        return kind.exchanges
    return cfg.OPTIM.MAX_EPOCH if mode_of(cfg, name) == "centralised" else cfg.FED.ROUNDS


def rounds_of(cfg: CfgNode, name: str) -> int:
    """The rounds or epochs for which the trainer runs."""
    usual, cap = usual_rounds(cfg, name), node(cfg, TRAINER_REGISTRY.get(name).config_node()).MAX_ROUNDS
    return usual if cap < 0 else min(cap, usual)


def hook_of(cfg: CfgNode, adapter: str) -> Hook:
    """The hook that runs this test-time adapter with its options from the config. An unknown name is a UserError."""
    kind = ADAPTER_REGISTRY.require(adapter)
    return Hook(kind, node(cfg, kind.config_node()))


def code_settings(*kinds: type[HasOptions]) -> Values:
    """The settings that stand for the code of these classes. Our own classes have none."""
    return {code_key(kind.config_node(), kind.__name__): code for kind in kinds if (code := code_hash(kind))}


def check_config(cfg: CfgNode) -> None:
    """Refuse whatever can be refused before any data or weights are read."""
    check_protocol(cfg, count_datasets(cfg.DATASET.NAME))
    check_adapters(cfg)


def check_adapters(cfg: CfgNode) -> None:
    """Refuse adapters that need something which the trainer's class shows that it lacks."""
    name = cfg.TRAINER.NAME
    if name not in trainer_names(cfg):
        return
    kind, mode = TRAINER_REGISTRY.get(name), mode_of(cfg, name)
    has_prompt = kind.offers_prompt(node(cfg, kind.config_node()))
    is_alone = mode == "local" and overrides(kind, Trainer, "build")
    keeps_apart = mode == "federated" and kind.personal and not overrides(kind, Trainer, "make_global")
    has = {
        "prompt": has_prompt,
        "class_features": has_prompt or overrides(kind, Trainer, "features_of_classes"),
        "global": not (is_alone or keeps_apart),
    }
    for adapter in names(cfg.TTA.METHODS):
        hook_of(cfg, adapter).require(f"{name} (local)" if is_alone else name, [need for need in has if not has[need]])
