"""`fedprompt train`, and its --update, as Python calls."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fed.api.arguments import Place, dataset_name, name_in, plain, values_of
from fed.api.run import Run
from fed.data.dataset import DatasetBase
from fed.federation.server import Server
from fed.federation.trainer import Trainer
from fed.runs.reuse import Source
from fed.runs.simulation import simulated_run
from fed.runs.updating import as_update
from fed.settings.registry import ADAPTER_REGISTRY, SERVER_REGISTRY, TRAINER_REGISTRY
from fed.testtime.adapter import Adapter
from fed.utils.log import Log

_OUTPUT_DIR = "output/{dataset}/{trainer}/{settings}/seed{seed}"  # as in the scripts


def train(
    trainer: str | type[Trainer],
    dataset: Place | type[DatasetBase] | DatasetBase | Sequence[Place | type[DatasetBase]],
    *,
    adapters: str | type[Adapter] | Sequence[str | type[Adapter]] | None = None,
    server: str | type[Server] = "",
    backbone: Place = "",
    seed: int = 1,
    settings: Mapping[str, Any] | None = None,
    preset: Place = "",
    output_dir: Place = _OUTPUT_DIR,
    model_dir: Place | Run = "",
    quiet: bool = False,
) -> Run:
    """Train, personalise and adapt. The same call resumes a run, or returns a finished one. A mistake raises UserError.

    A class needs no decorator: passing it registers it under its name.

    Args:
        trainer: a name from `fedprompt list`, or a class.
        dataset: a name, an image folder or a CSV file, a class, or a `DatasetBase` with its images.
        adapters: those that follow the trainer, in place of its preset's.
        server: the server rule; by default FedAvg.
        backbone: CLIP's weights, by name or path; by default OpenAI's ViT-B/16.
        seed: fixes everything.
        settings: config values by key, as in {"FED.ROUNDS": 50}. They win over the other arguments.
        preset: one of the trainer's YAML files by its stem, or the path of one.
        output_dir: the run folder. The default is `output/{dataset}/{trainer}/{settings}/seed{seed}`, so that other
            settings or edited code get another.
        model_dir: an earlier run, whose training this one takes.
        quiet: print only warnings.
    """
    chosen = {
        "TRAINER.NAME": name_in(TRAINER_REGISTRY, trainer),
        "SEED": -1 if seed is None else seed,
        "OUTPUT_DIR": output_dir or _OUTPUT_DIR,
    }
    if adapters is not None:
        listed = adapters if isinstance(adapters, list | tuple) else [adapters]
        chosen["TTA.METHODS"] = [name_in(ADAPTER_REGISTRY, adapter) for adapter in listed]
    chosen |= {"FED.SERVER": name_in(SERVER_REGISTRY, server)} if server else {}
    chosen |= {"MODEL.BACKBONE.NAME": backbone} if backbone else {}
    source = Source(plain(model_dir.folder if isinstance(model_dir, Run) else model_dir or ""))
    with dataset_name(dataset) as name:
        values = plain(chosen | {"DATASET.NAME": name}) | values_of(settings)
        runner = simulated_run(values, plain(preset or ""), source, Log(logging.WARNING if quiet else logging.INFO))
        runner.execute()
    return Run(runner.folder)


def update(
    run: Place | Run,
    dataset: Place = "",
    *,
    settings: Mapping[str, Any] | None = None,
    output_dir: Place = "",
    quiet: bool = False,
) -> Run:
    """Train an earlier run again, with its settings and from its weights, on its images as they are now.

    Args:
        run: the earlier run, which stays as it is.
        dataset: the image folder or CSV file, if it has moved.
        settings: config values by key, in place of the earlier run's.
        output_dir: the new run's folder; by default the earlier one's name with "-updated".
        quiet: print only warnings.
    """
    places = {key: place for key, place in (("DATASET.NAME", dataset), ("OUTPUT_DIR", output_dir)) if place}
    values, preset = as_update(
        plain(run.folder if isinstance(run, Run) else run), plain(places) | values_of(settings), ""
    )
    runner = simulated_run(values, preset, messages=Log(logging.WARNING if quiet else logging.INFO))
    runner.execute()
    return Run(runner.folder)
