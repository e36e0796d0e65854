"""Every config key, with its default. docs/configuration.md says what each means."""

from fed.clip.precision import PRECISIONS
from fed.data.dataset import DatasetBase
from fed.data.partitions import PARTITIONS
from fed.federation.trainer import Trainer
from fed.settings.options import Option
from fed.settings.registry import ADAPTER_REGISTRY, DATASET_REGISTRY, TRAINER_REGISTRY
from fed.settings.values import Values
from fed.testtime.adapter import Adapter
from fed.utils.errors import UserError
from fed.utils.limits import MOST_CLIENTS

_ENGINE = {
    "OUTPUT_DIR": Option("./output"),
    "RESUME": Option(""),
    "SEED": Option(-1),
    "USE_CUDA": Option(True),
    "PROTOCOL": Option("official", choices=("official", "BRFL", "base2new", "coop_base2new", "cross_dataset")),
    "DATASET.NAME": Option(""),
    "DATASET.TARGETS": Option(""),
    "DATASET.ROOT": Option(""),
    "DATASET.NUM_SHOTS": Option(-1, at_least=0),
    "DATASET.SUBSAMPLE_CLASSES": Option("all", choices=("all", "base", "new")),
    "DATASET.TEMPLATE": Option(""),
    "DATASET.LAYOUT": Option("", choices=("", "classes", "sites")),
    "DATASET.CLASS_NAMES": Option(""),
    "DATASET.SKIP_UNREADABLE": Option(False),
    "DATALOADER.NUM_WORKERS": Option(4, at_least=0),
    "DATALOADER.CHUNK": Option(0, at_least=0),
    "DATALOADER.MEMORY_GB": Option(0.0, at_least=0),
    "DATALOADER.PATCH_CACHE_GB": Option(-1.0, at_least=0),
    "DATALOADER.TRAIN_X.BATCH_SIZE": Option(32, at_least=1),
    "DATALOADER.TRAIN_X.DROP_LAST": Option(True),
    "INPUT.TRANSFORMS": Option(()),
    "INPUT.RRCROP_SCALE": Option((0.08, 1.0)),
    "MODEL.BACKBONE.NAME": Option(""),
    "MODEL.INIT_WEIGHTS": Option(""),
    "MODEL.PRECISION": Option("fp32", choices=tuple(PRECISIONS)),
    "OPTIM.NAME": Option("sgd", choices=("sgd", "adam", "adamw")),
    "OPTIM.LR": Option(0.002, at_least=0),
    "OPTIM.MOMENTUM": Option(0.9, at_least=0),
    "OPTIM.WEIGHT_DECAY": Option(5e-4, at_least=0),
    "OPTIM.MAX_EPOCH": Option(200, at_least=1),
    "OPTIM.LR_SCHEDULER": Option("cosine", choices=("cosine", "constant", "single_step")),
    "OPTIM.WARMUP_EPOCH": Option(-1, at_least=0),
    "OPTIM.WARMUP_TYPE": Option("constant", choices=("constant", "linear")),
    "OPTIM.WARMUP_CONS_LR": Option(1e-5, at_least=0),
    "TRAINER.NAME": Option(""),
    "TRAINER.ROWS": Option(""),
    "FED.MODE": Option("", choices=("", "centralised", "local", "federated")),
    "FED.TRAINER": Option(""),
    "FED.NUM_CLIENTS": Option(20, at_least=1, at_most=MOST_CLIENTS),
    "FED.CLASSES_PER_CLIENT": Option(20, at_least=2),
    "FED.PARTITION": Option("", choices=("", *PARTITIONS)),
    "FED.CLIENTS_PER_DOMAIN": Option(1, at_least=1),
    "FED.ALPHA": Option(0.01, above=0),
    "FED.ROUNDS": Option(100, at_least=1),
    "FED.LOCAL_EPOCHS": Option(1, at_least=1),
    "FED.FRACTION": Option(1.0, above=0, at_most=1),
    "FED.WEIGHTS": Option("size", choices=("size", "equal")),
    "FED.PROX_MU": Option(0.0, at_least=0),
    "FED.DP_CLIP": Option(0.0, at_least=0),
    "FED.DP_NOISE": Option(0.0, at_least=0),
    "FED.DP_DELTA": Option(1e-5, above=0, at_most=0.5),
    "FED.VALIDATE_EVERY": Option(0, at_least=0),
    "FED.FINETUNE_EPOCHS": Option(0, at_least=0),
    "FED.FINETUNE_LR": Option(-1.0, at_least=0),
    "FED.CHECKPOINT_SECONDS": Option(60.0, at_least=0),
    "FED.CLIENT_MEMORY_GB": Option(4.0, at_least=0),
    "BRFL.SEVERITY": Option(5, at_least=1, at_most=5),
    "BRFL.PARAMETER_SET": Option(0, choices=(0, 32, 224)),
    "BRFL.STREAMS": Option("paper", choices=("paper", "mixtures")),
    "TTA.METHODS": Option(""),
    "TTA.VIEWS": Option(64, at_least=1),
    "TTA.STREAM_LENGTH": Option(0, at_least=0),
    "TEST.SPLIT": Option("test", choices=("test", "val")),
}

# Where a protocol's published setting differs from the defaults.
PROTOCOL_VALUES: dict[str, Values] = {
    "base2new": {"DATASET.NUM_SHOTS": 8},
    "coop_base2new": {"DATASET.NUM_SHOTS": 16},
    "cross_dataset": {"DATASET.NUM_SHOTS": 8, "FED.CLASSES_PER_CLIENT": 5, "FED.FRACTION": 0.1},
}

# Keys that say where and how to run, and leave the results as they are, bar rounding.
OPERATIONAL = (
    "OUTPUT_DIR",
    "RESUME",
    "USE_CUDA",
    "DATASET.ROOT",
    "DATASET.SKIP_UNREADABLE",
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.CHUNK",
    "DATALOADER.MEMORY_GB",
    "DATALOADER.PATCH_CACHE_GB",
    "FED.VALIDATE_EVERY",
    "FED.CHECKPOINT_SECONDS",
    "FED.CLIENT_MEMORY_GB",
)


def all_options() -> dict[str, Option]:
    options = dict(_ENGINE)
    for registry, base in ((TRAINER_REGISTRY, Trainer), (ADAPTER_REGISTRY, Adapter), (DATASET_REGISTRY, DatasetBase)):
        for name in registry.registered_names():
            if not issubclass(kind := registry.get(name), base):
                raise UserError(f"{name} is in fedprompt's registry, so it must extend fed.{base.__name__}")
            options |= kind.declared_options()
    return options


def default_values() -> Values:
    return {key: option.default for key, option in all_options().items()}


def method_node(key: str) -> str:
    """TRAINER.COOP for TRAINER.COOP.N_CTX; nothing for a key of the engine's."""
    section, *rest = key.split(".")
    return f"{section}.{rest[0]}" if section in ("TRAINER", "TTA") and len(rest) > 1 else ""
