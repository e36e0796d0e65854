"""The engine's config keys. docs/reference/keys.md is made from these. Links in their help start at docs/."""

from collections.abc import Callable
from functools import partial

from fed.settings.options import Option, Stage
from fed.settings.registry import REGISTRIES
from fed.settings.values import Values
from fed.utils.limits import MOST_CLASSES, MOST_CLIENTS, MOST_EPOCHS, MOST_SEED, MOST_VIEWS, MOST_WORKERS

# Kinds of key that several have in common.
_machine = partial(Option, may_change=True, per_machine=True)
_own_data = partial(Option, stage=Stage.READING, per_machine=True)
_dealing = partial(Option, stage=Stage.DEALING)
_optimiser = partial(Option, in_export=True)
_adapting = partial(Option, stage=Stage.ADAPTING, in_export=True, for_predict=True)
_scoring = partial(Option, stage=Stage.SCORING)

# The protocols that test on other domains than they train on. Under the first two, a target belongs to no client.
HELD_OUT_DOMAINS = "leave_one_domain_out", "single_source"
DOMAIN_PROTOCOLS = *HELD_OUT_DOMAINS, "latte"
DOMAIN_KEYS = "DATASET.SOURCE_DOMAINS", "DATASET.TARGET_DOMAINS"

# The order is that of a run's config.yaml.
ENGINE_OPTIONS = {
    "OUTPUT_DIR": _machine(
        "./output",
        help="the run folder; may hold `{dataset}`, `{trainer}`, `{settings}` (a hash that seeds share) and `{seed}`",
    ),
    "RESUME": Option(
        "",
        may_change=True,
        simulation_only=True,
        help="another folder, whose training this run carries on. If it holds no checkpoint, there is a notice",
    ),
    "SEED": Option(
        -1,
        at_most=MOST_SEED,
        in_export=True,
        for_predict=True,
        help="fixes everything; if negative, one is drawn and stored",
    ),
    "DEVICE": _machine(
        "auto",
        for_predict=True,
        help="`cpu`, `cuda`, `cuda:1` and so on, or `mps` for Apple's GPUs. `auto` is CUDA if there is one, and else "
        "the CPU; see [Devices](backbones.md#devices)",
    ),
    "USE_CUDA": _machine(True, for_predict=True, help="Dassl's key: False keeps `DEVICE auto` on the CPU"),
    "DETERMINISTIC": _machine(
        False,
        for_predict=True,
        help="make runs on CUDA [repeat bit for bit](backbones.md#repeating-a-run), more slowly",
    ),
    "PROTOCOL": _dealing(
        "official",
        choices=("official", "BRFL", "base2new", "coop_base2new", "cross_dataset", *DOMAIN_PROTOCOLS),
        simulation_only=True,
        help="how clients and test sets are made; see [Protocols](protocols.md)",
    ),
    "DATASET.NAME": Option(
        "", help="a registered name, config stem, image folder or CSV; under base2new a list, or `all`"
    ),
    "DATASET.TARGETS": _scoring("", simulation_only=True, help="under cross_dataset, the list of datasets to test on"),
    "DATASET.SOURCE_DOMAINS": _dealing(
        (), simulation_only=True, help="the [domains](protocols.md#across-domains) to train on; `--source-domains`"
    ),
    "DATASET.TARGET_DOMAINS": _dealing(
        (), simulation_only=True, help="the domains to test on, by default all others; `--target-domains`"
    ),
    "DATASET.SEVERITY": _scoring(
        5, at_least=1, at_most=5, help="which images of [CIFAR-C](datasets.md#cifar-c) are read"
    ),
    "DATASET.ROOT": _machine("", help="the data folder; by default `$DATA`"),
    "DATASET.NUM_SHOTS": Option(
        -1, at_least=0, simulation_only=True, help="training images of each class, over all clients; -1 is all"
    ),
    "DATASET.SUBSAMPLE_CLASSES": Option(
        "all",
        choices=("all", "base", "new"),
        simulation_only=True,
        help="base is the first half of the classes, and new the second",
    ),
    "DATASET.TEMPLATE": Option(
        "",
        lists_templates=True,
        for_predict=True,
        help="the hand-written prompt, with `{}` for the class name, or a [list](baselines.md#lists-of-templates) of "
        "them; by default the dataset's",
    ),
    "DATASET.LAYOUT": _own_data(
        "",
        choices=("", "classes", "sites"),
        help="what the first level of [your own folder](datasets.md#your-own-data) holds, where that is unclear",
    ),
    "DATASET.CLASS_NAMES": _own_data(
        "", names_content=True, help="a [table](datasets.md#class-names) from your labels to the words that CLIP reads"
    ),
    "DATASET.SKIP_UNREADABLE": _own_data(
        False, may_change=True, help="list your unreadable images and go on without them"
    ),
    "DATASET.SPLIT_FROM": _own_data(
        "",
        may_change=True,
        help="an earlier run, whose images [keep their sides](datasets.md#the-split). By default, the run that this "
        "one resumes or takes weights from",
    ),
    "DATASET.UNSEEN": _own_data(
        False,
        may_change=True,
        help="your word that loaded weights [never saw](runs.md#what-the-weights-have-seen) these images",
    ),
    "DATALOADER.NUM_WORKERS": _machine(
        4,
        at_least=0,
        at_most=MOST_WORKERS,
        for_predict=True,
        help="threads that decode images; with a GPU, also processes that corrupt them",
    ),
    "DATALOADER.CHUNK": _machine(
        0,
        at_least=0,
        for_predict=True,
        help="images in one forward and backward pass, and the most clients that step together; 0 goes by the memory "
        "budget. The step stays the same",
    ),
    "DATALOADER.MEMORY_GB": _machine(
        0.0,
        at_least=0,
        for_predict=True,
        help="the [memory budget](design.md#memory) for one pass, without the weights; 0 is 2 GB on a CPU, half "
        "of a CUDA GPU, and a quarter of Apple's",
    ),
    "DATALOADER.PATCH_CACHE_GB": _machine(
        -1.0,
        at_least=0,
        help="the most that a run may add to the [cache of patch tokens](runs.md#the-feature-cache); "
        "-1 is whatever fits",
    ),
    "DATALOADER.TRAIN_X.BATCH_SIZE": _optimiser(32, at_least=1, help="images in a step"),
    "DATALOADER.TRAIN_X.DROP_LAST": _optimiser(True, help="drop a partial batch, unless it is the only one"),
    "INPUT.TRANSFORMS": Option(
        (),
        help="`random_resized_crop` and `random_flip` augment training, and bypass the cache. `normalize` is accepted, "
        "and always done",
    ),
    "INPUT.RRCROP_SCALE": Option((0.08, 1.0), help="the least and the greatest share of the area that a crop keeps"),
    "MODEL.BACKBONE.NAME": Option(
        "", per_machine=True, names_content=True, help="[CLIP's weights](backbones.md); by default OpenAI's ViT-B/16"
    ),
    "MODEL.INIT_WEIGHTS": Option(
        "",
        per_machine=True,
        names_content=True,
        help="a run folder, export or [CoOp checkpoint](coop.md#checkpoints) for the named trainer to start from",
    ),
    "MODEL.PRECISION": Option(
        "auto",
        choices=("auto", "fp32", "bf16", "fp16"),
        unrecorded="fp32",
        in_export=True,
        for_predict=True,
        help="the towers' [precision](backbones.md#precision). `auto` is fp16 on CUDA and fp32 elsewhere, or that of "
        "the run which this one continues",
    ),
    "OPTIM.NAME": _optimiser(
        "sgd", choices=("sgd", "adam", "adamw"), help="the optimiser. Each client keeps its own state between rounds"
    ),
    "OPTIM.LR": _optimiser(0.002, at_least=0, help="the learning rate"),
    "OPTIM.MOMENTUM": _optimiser(0.9, at_least=0, help="SGD's momentum"),
    "OPTIM.WEIGHT_DECAY": _optimiser(5e-4, at_least=0, help="weight decay, on all that is learned"),
    "OPTIM.MAX_EPOCH": _optimiser(200, at_least=1, at_most=MOST_EPOCHS, help="epochs of centralised training"),
    "OPTIM.LR_SCHEDULER": _optimiser(
        "cosine",
        choices=("cosine", "constant", "single_step"),
        help="`FED.SCHEDULE` says when it steps. single_step is Dassl's name for constant",
    ),
    "OPTIM.WARMUP_EPOCH": _optimiser(
        -1, at_least=0, at_most=MOST_EPOCHS, help="epochs or rounds of Dassl's warm-up; -1 is none"
    ),
    "OPTIM.WARMUP_TYPE": _optimiser("constant", choices=("constant", "linear"), help="the shape of the warm-up"),
    "OPTIM.WARMUP_CONS_LR": _optimiser(1e-5, at_least=0, help="the learning rate of a constant warm-up"),
    "TRAINER.NAME": Option(
        "", stage=Stage.ROWS, help="the trainer whose preset applies, and which fine-tuning and adapters follow"
    ),
    "TRAINER.ROWS": Option(
        "",
        stage=Stage.ROWS,
        help="the trainers in the table, in order; by default the named one. All train on the same clients",
    ),
    "FED.MODE": Option(
        "",
        choices=("", "centralised", "local", "federated"),
        help="for every row, in place of the trainer's own mode. Under local each client trains alone, and under "
        "centralised one holder has all clients' images",
    ),
    "FED.TRAINER": Option(
        "", help="with `--trainer Federated`, [the Dassl trainer to federate](coop.md#your-trainer-in-our-federation)"
    ),
    "FED.NUM_CLIENTS": _dealing(20, at_least=1, at_most=MOST_CLIENTS, help="clients under official and BRFL"),
    "FED.CLASSES_PER_CLIENT": _dealing(
        20, at_least=2, at_most=MOST_CLASSES, help="a client's classes under base2new and cross_dataset"
    ),
    "FED.PARTITION": _dealing(
        "",
        choices=("", "iid", "dirichlet", "pathological", "domain"),
        help="[how images are dealt](protocols.md#official); by default iid, or domain for data with sites. BRFL takes "
        "dirichlet or domain, and coop_base2new pathological",
    ),
    "FED.CLIENTS_PER_DOMAIN": _dealing(
        1,
        at_least=1,
        at_most=MOST_CLIENTS,
        simulation_only=True,
        help="clients for each domain, under that partition or latte",
    ),
    "FED.SHOTS": _dealing(
        -1,
        at_least=1,
        simulation_only=True,
        help="training images of each class at each client, drawn after the dealing; -1 is all",
    ),
    "FED.ALPHA": _dealing(0.01, above=0, help="the Dirichlet concentration; lower is more skewed"),
    "FED.ROUNDS": Option(
        100,
        at_least=1,
        at_most=MOST_EPOCHS,
        in_export=True,
        help="rounds of training. The last round's model is the one scored",
    ),
    "FED.LOCAL_EPOCHS": Option(1, at_least=1, at_most=MOST_EPOCHS, help="a client's epochs in each round"),
    "FED.FRACTION": Option(1.0, above=0, at_most=1, help="the share of clients drawn each round"),
    "FED.SCHEDULE": Option(
        "round",
        choices=("round", "client"),
        help="what moves the learning rate along its schedule: every round, or only those in which a client is drawn, "
        "as in FedTPG's code",
    ),
    "FED.WEIGHTS": Option(
        "size",
        choices=("size", "equal"),
        in_export=True,
        help="whether the server weighs each upload by its client's number of training images",
    ),
    "FED.SERVER": Option(
        "FedAvg",
        help="the [rule](baselines.md#server-rules) by which the server merges uploads, for every federated row",
    ),
    "FED.PROX_MU": Option(
        0.0,
        at_least=0,
        help="FedProx: the loss gains μ/2 times the squared distance of the shared tensors from those received",
    ),
    "FED.DP_CLIP": Option(
        0.0,
        at_least=0,
        help="the norm to which each client's update is [clipped](privacy.md#noise); 0 is none",
    ),
    "FED.DP_NOISE": Option(
        0.0, at_least=0, help="the deviation of the noise for differential privacy, as a multiple of `FED.DP_CLIP`"
    ),
    "FED.DP_DELTA": Option(1e-5, above=0, at_most=0.5, help="the δ at which ε is reported"),
    "FED.VALIDATE_EVERY": Option(
        0,
        at_least=0,
        may_change=True,
        help="rounds between scorings of the clients' validation images, for the report and TensorBoard; 0 is never",
    ),
    "FED.SAFEGUARDS": _machine(
        "auto",
        choices=("auto", "pooled", "local", "none"),
        help="the [temperature, threshold and reference for drift](predicting.md#where-the-safeguards-come-from). "
        "`pooled` fits them for the global model too, and `local` only at each client. `auto` is pooled under "
        "`PROTOCOL official`, and otherwise none",
    ),
    "FED.FINETUNE_EPOCHS": Option(
        0,
        at_least=0,
        at_most=MOST_EPOCHS,
        stage=Stage.FINE_TUNING,
        help="epochs in which each client tunes its own copy after the last round; adds a `+FT` row",
    ),
    "FED.FINETUNE_LR": Option(
        -1.0, at_least=0, stage=Stage.FINE_TUNING, help="the constant rate of fine-tuning; -1 is the training rate"
    ),
    "FED.CHECKPOINT_SECONDS": Option(60.0, at_least=0, may_change=True, help="the shortest time between checkpoints"),
    "FED.CLIENT_MEMORY_GB": _machine(
        4.0, at_least=0, help="memory for idle clients' state; the state of those who do not fit waits on disk"
    ),
    "BRFL.SEVERITY": _scoring(5, at_least=1, at_most=5, help="the severity of the corruptions"),
    "BRFL.PARAMETER_SET": _scoring(
        0,
        choices=(0, 32, 224),
        help="32 is CIFAR-10-C's corruptions and 224 ImageNet-C's; 0 takes 32 where the shorter side is at most 64 px",
    ),
    "BRFL.STREAMS": _scoring(
        "paper", choices=("paper", "mixtures"), help="the paper's test streams, or [mixtures](protocols.md#mixtures)"
    ),
    "TTA.METHODS": Option("", stage=Stage.ROWS, in_export=True, help="adapters, each a row of the table"),
    "TTA.VIEWS": _adapting(64, at_least=1, at_most=MOST_VIEWS, help="views of a test image, itself included"),
    "TTA.STREAM_LENGTH": _adapting(
        0,
        at_least=0,
        help="cut each stream into pieces this long, on each of which an adapter starts afresh; 0 is uncut. Readings "
        "are the pieces' mean",
    ),
    "TEST.SPLIT": _scoring("test", choices=("test", "val"), help="the images that are scored. Choose settings on val"),
}

# Where a protocol's published setting differs from the defaults.
PROTOCOL_VALUES: dict[str, Values] = {
    "base2new": {"DATASET.NUM_SHOTS": 8},
    "coop_base2new": {"DATASET.NUM_SHOTS": 16},
    "cross_dataset": {"DATASET.NUM_SHOTS": 8, "FED.CLASSES_PER_CLIENT": 5, "FED.FRACTION": 0.1},
    "latte": {"FED.CLIENTS_PER_DOMAIN": 10},
}


def all_options() -> dict[str, Option]:
    """The engine's options, and those of every registered trainer, adapter, dataset and server rule."""
    options = dict(ENGINE_OPTIONS)
    for registry in REGISTRIES:
        options |= registry.declared_options()
    return options


def default_values() -> Values:
    """The default of every config key, including the keys of all classes that are registered so far."""
    return {key: option.default for key, option in all_options().items()}


def engine_keys(condition: Callable[[Option], object]) -> list[str]:
    """The engine's keys whose options meet the condition."""
    return [key for key, option in ENGINE_OPTIONS.items() if condition(option)]
