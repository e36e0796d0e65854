"""The one round loop. It knows its clients only through messages."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fed.federation.messages import Backend, Message
from fed.federation.server import FedAvg
from fed.utils.errors import UserError
from fed.utils.progress import progress
from fed.utils.seeding import generator
from fed.utils.tensor_files import read_tensors, write_tensors

log = logging.getLogger(__name__)

Round = dict[str, Any]  # its number, rate, mean loss, clients and bytes uploaded, and what a watcher added


@dataclass(frozen=True)
class Schedule:
    rates: Sequence[float]  # one for each round
    seed: int
    local_epochs: int = 1
    fraction: float = 1.0
    checkpoint_seconds: float = 60.0
    all_start: bool = False  # whether every client takes part in the first round


def run_rounds(
    server: FedAvg, backend: Backend, schedule: Schedule, checkpoint: Path, watch: Callable[[Round], Round] = dict
) -> list[Round]:
    """Train to the last round, from the checkpoint if there is one, and return the record of every round.

    All randomness is a function of the seed, the round and the client, so a checkpoint needs to hold none.
    `watch` sees each round's record, and returns it with whatever it adds.
    """
    rounds = len(schedule.rates)
    if checkpoint.exists():
        history = _restore(server, backend, checkpoint)
        log.info(f"Found {len(history)} of {rounds} rounds done in {checkpoint.parent}")
    else:
        history = []
        _save(server, backend, history, checkpoint)

    saved = time.monotonic()
    remaining = range(len(history) + 1, rounds + 1)
    for number in progress("Training", "round", remaining, initial=len(history), total=rounds):
        orders = {"round": number, "lr": schedule.rates[number - 1], "epochs": schedule.local_epochs}
        fraction = 1.0 if schedule.all_start and number == 1 else schedule.fraction
        selected = select(backend.clients, fraction, schedule.seed, number)
        selected = _replacing(backend.away, selected, backend.clients, schedule.seed, number)
        uploads = backend.call("fit", {client: Message(server.send(client), orders) for client in selected})
        if not uploads:
            raise UserError(f"no client answered in round {number}; run the same command to carry on")
        server.merge(uploads)
        history.append(watch(_record(orders, uploads)))
        if "loss" in history[-1]:
            log.debug(f"round {number}/{rounds}: loss {history[-1]['loss']:.4f}, rate {orders['lr']:.3g}")
        if number == rounds or time.monotonic() - saved >= schedule.checkpoint_seconds:
            _save(server, backend, history, checkpoint)
            saved = time.monotonic()
    backend.call("save", dict.fromkeys(backend.clients, Message()))  # lets clients drop the checkpoint before last
    return history


def rounds_done(checkpoint: Path) -> int:
    return len(read_tensors(checkpoint)[1]["history"]) if checkpoint.exists() else 0


def write_checkpoint(checkpoint: Path, server: FedAvg, history: list[Round], clients: dict[str, int]) -> None:
    """`clients` gives the round of each one's state."""
    write_tensors(checkpoint, server.state(), {"history": history, "clients": clients})


def select(clients: Sequence[str], fraction: float, seed: int, round_number: int) -> list[str]:
    count = max(1, round(fraction * len(clients)))
    return sorted(generator(seed, "selection", round_number).choice(sorted(clients), count, replace=False).tolist())


def _replacing(away: list[str], selected: list[str], clients: list[str], seed: int, round_number: int) -> list[str]:
    """The draw follows from the seed, so a round of dead clients would otherwise stop the run at every attempt."""
    if not away:
        return selected
    spare = generator(seed, "stand-ins", round_number).permutation(sorted({*clients} - {*selected, *away})).tolist()
    return sorted(spare.pop() if client in away and spare else client for client in selected)


def _record(orders: dict[str, Any], uploads: dict[str, Message]) -> Round:
    reports = [upload.values for upload in uploads.values()]
    examples = sum(report["examples"] for report in reports)
    losses = [report["loss"] * report["examples"] for report in reports if "loss" in report]  # a site keeps its own
    return {
        "round": orders["round"],
        "lr": orders["lr"],
        **({"loss": sum(losses) / examples} if losses else {}),
        "clients": len(uploads),
        "bytes": sum(tensor.nbytes for upload in uploads.values() for tensor in upload.tensors.values()),
    }


def _save(server: FedAvg, backend: Backend, history: list[Round], checkpoint: Path) -> None:
    """The server's file comes last and names each client's, so a kill at any moment leaves a whole set."""
    replies = backend.call("save", dict.fromkeys(backend.clients, Message()))
    clients = {client: reply.values["round"] for client, reply in replies.items()}
    write_checkpoint(checkpoint, server, history, clients)


def _restore(server: FedAvg, backend: Backend, checkpoint: Path) -> list[Round]:
    state, record = read_tensors(checkpoint)
    server.restore(state)
    backend.call("restore", {client: Message(values={"round": at}) for client, at in record["clients"].items()})
    return record["history"]
