"""What TPT and COTE's low step add to routing alone, on a draw of images: a whole stream's views take days on a CPU.

RUN is a finished BRFL run of COTE's routing. Each drawn image takes the route that its whole stream took there.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.stats import ttest_1samp
from tabulate import tabulate
from yacs.config import CfgNode

from fed import Deployed, Stream
from fed.cli.flags import add_overrides, pairs
from fed.data.streams import Example
from fed.evaluation.scoring import Row
from fed.federation.in_process import InProcess
from fed.federation.loop import restore_checkpoint
from fed.runs.layout import CONFIG, RESULTS
from fed.runs.lineup import hook_of
from fed.runs.parts import features_of
from fed.runs.simulation import Simulation
from fed.settings.config import resolve
from fed.settings.values import Values, changed
from fed.settings.yaml_files import read_yaml
from fed.utils.errors import ending_cleanly
from fed.utils.files import read_json
from fed.utils.progress import progress
from fed.utils.seeding import generator

STREAMS = "ori", "corr", "ooc"  # Mix only repeats their images
ROUTING_ALONE = "Routing alone"


def draw(simulation: Simulation, run: Path, count: int) -> dict[tuple[str, str], list[Example]]:
    """The drawn images, by their client and by the route of their stream."""
    scores = read_json(run / RESULTS)["clients"]["COTE"]
    everything = [
        (name, scores[name][stream]["route"], example)
        for name, client in simulation.federation.clients.items()
        for stream in STREAMS
        for example in client.streams[stream]
    ]
    drawn = defaultdict(list)
    for index in generator(simulation.cfg.SEED, "drawn views").permutation(len(everything))[:count]:
        name, route, example = everything[index]
        drawn[name, route].append(example)
    return drawn


def rows(route: str) -> dict[str, tuple[str, Values]]:
    """Each row's adapter and keys, for images that take this route."""
    # ψ = M − λ·M_csi is positive when λ is 0 and negative when λ is above 1, so these keys force the route.
    routed = {"TTA.COTE.LAMBDA": 0.0 if route == "global" else 2.0, "TTA.COTE.TIE": route, "TTA.COTE.HIGH_LR": 0.0}
    return {
        ROUTING_ALONE: ("COTE", routed | {"TTA.COTE.LOW_LR": 0.0}),
        "COTE's low step": ("COTE", routed),
        "TPT, from the route's prompt": ("TPT", {"TTA.TPT.START": route}),
        "TPT, from the local prompt": ("TPT", {"TTA.TPT.START": "local"}),
    }


def outcomes(run: Path, count: int, overrides: Values) -> dict[str, list[bool]]:
    """For each row, whether it gets each drawn image right."""
    simulation = Simulation.load(resolve(read_yaml(run / CONFIG) | overrides))
    cfg, (method,) = simulation.cfg, [method for method in simulation.methods if method.is_named]
    clients, features = simulation.clients[method].new(run), features_of(cfg, simulation.clip)
    restore_checkpoint(method.server, InProcess(clients), method.checkpoint(run))

    def is_right(cfg: CfgNode, adapter: str, model: Deployed, examples: Sequence[Example]) -> list[bool]:
        stream = Stream([example.picture for example in examples], features, cfg.SEED, cfg.TTA.VIEWS)
        predictions = hook_of(cfg, adapter).run(model, stream)[0].argmax(1).tolist()
        return [label == example.label for label, example in zip(predictions, examples, strict=True)]

    found = defaultdict(list)
    for (name, route), examples in progress("Adapting", "group", draw(simulation, run, count).items()):
        client = clients[name]
        model = client.deployed(Row("", personalised=True), method.server.deploy_with_global(name), client.classes)
        for row, (adapter, keys) in rows(route).items():
            found[row] += is_right(changed(cfg, keys), adapter, model, examples)
    return found


def paired(is_right: Sequence[bool], baseline: Sequence[bool]) -> list[object]:
    """The accuracy, the images gained and lost, and the mean difference in points with its 95% t interval."""
    differences = 100 * (np.array(is_right, float) - np.array(baseline, float))
    low, high = ttest_1samp(differences, 0).confidence_interval() if differences.any() else (0, 0)
    gained, lost = (differences > 0).sum(), (differences < 0).sum()
    return [100 * np.mean(is_right), gained, lost, differences.mean(), f"{low:+.1f} to {high:+.1f}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--images", type=int, default=150)
    add_overrides(parser)
    args = parser.parse_intermixed_args(argv)
    with ending_cleanly():
        found = outcomes(args.run, args.images, pairs(args.overrides))
    table = [[row, *paired(is_right, found[ROUTING_ALONE])] for row, is_right in found.items()]
    print(tabulate(table, ["", "Accuracy", "Gained", "Lost", "Difference", "95% interval"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
