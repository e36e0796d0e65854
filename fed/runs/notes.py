"""What a reader of a run's table has to know about it."""

from collections.abc import Mapping, Sequence
from typing import Any

from yacs.config import CfgNode

from fed.federation.privacy import epsilon
from fed.runs.method import Method
from fed.settings.keys import ENGINE_OPTIONS


def notes(cfg: CfgNode, methods: Sequence[Method], datasets: Mapping[str, Any]) -> list[str]:
    """The lines under the table."""
    trained, lines = [method for method in methods if method.trains], []
    for method in trained:
        if method.mode == "local":
            lines.append(f"{method.name}: each client trained alone.")
        if method.mode == "federated" and ENGINE_OPTIONS["FED.SERVER"].default != cfg.FED.SERVER:
            lines.append(f"{method.name}: the server's rule was {cfg.FED.SERVER}.")
        if method.prox_mu:
            lines.append(f"{method.name} trained with FedProx, at μ = {method.prox_mu:g}.")
        if method.epsilon is not None:
            lines.append(_privacy(cfg, method.name, method.epsilon))
        if method.initial_weights:
            lines.append(method.initial_weights.note(method.name))
            if cfg.FED.DP_NOISE:
                lines.append(
                    f"{method.name} claims no ε, since the noise does not cover what those weights had learned."
                )
            if "BRFL" in (cfg.PROTOCOL, method.initial_weights.protocol):
                lines.append(
                    "BRFL deals training and test images anew, so those weights may have seen the test images."
                )
        if method.rounds not in (0, method.usual_rounds):
            lines.append(f"{method.name} trained for {method.rounds} rounds, not {method.usual_rounds}.")
    noisy = [method.rounds for method in trained if method.epsilon is not None]
    if cfg.FED.DP_NOISE and len(noisy) > 1 and not any(method.initial_weights for method in trained):
        lines.append(f"Together they have ε = {epsilon(cfg.FED.DP_NOISE, sum(noisy), cfg.FED.DP_DELTA):,.2f}.")
    lines += [f"{method.name}: {note}" for method in methods for note in method.trainer.notes]
    stepping = [method for method in trained if method.takes_steps]
    if any(method.lr != cfg.OPTIM.LR for method in stepping):
        lines.append(f"Learning rates: {', '.join(f'{method.name} {method.lr:g}' for method in stepping)}.")
    has_adapters = any(method.hooks for method in methods)
    usual_views = ENGINE_OPTIONS["TTA.VIEWS"].default
    if has_adapters and usual_views != cfg.TTA.VIEWS:
        lines.append(f"Adapters had {cfg.TTA.VIEWS} views of an image, where the papers use {usual_views}.")
    if has_adapters and cfg.TTA.STREAM_LENGTH:
        lines.append(f"Adapters started afresh after every {cfg.TTA.STREAM_LENGTH} images.")
    if (cfg.PROTOCOL != "BRFL" or cfg.FED.PARTITION == "domain") and (own := unofficial(datasets)):
        lines.append(f"Not on the official split: {', '.join(own)}. A fixed split of what was found stands in for it.")
    return lines + [note for dataset in datasets.values() if (note := getattr(dataset, "note", ""))]


def _privacy(cfg: CfgNode, method: str, spent: float) -> str:
    clipped = f"{method}: updates were clipped to {cfg.FED.DP_CLIP:g}"
    if not cfg.FED.DP_NOISE:
        return f"{clipped}, with no noise and so no guarantee of privacy."
    return (
        f"{clipped}, with noise of {cfg.FED.DP_NOISE:g} times that. "
        f"Its shared tensors have ε = {spent:,.2f} for each client, at δ = {cfg.FED.DP_DELTA:g}."
    )


def unofficial(datasets: Mapping[str, Any]) -> list[str]:
    """The titles of the datasets whose split we had to make up."""
    return [title for title, dataset in datasets.items() if not getattr(dataset, "official_split", True)]
