"""The one round loop. It knows its clients only through messages."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fed.federation.coordinator import Coordinator
from fed.federation.messages import Message, Transport
from fed.utils.errors import UserError
from fed.utils.progress import progress
from fed.utils.seeding import generator
from fed.utils.tensor_files import read_tensors, write_tensors

log = logging.getLogger(__name__)

Round = dict[str, Any]  # its number, rate, mean loss, logged values, clients and bytes, and what a watcher added


@dataclass(frozen=True)
class Schedule:
    """How many rounds the loop runs, at which learning rates, and with which clients.

    Args:
        rates: the learning rate of each round. Its length is the number of rounds.
        seed: decides which clients are drawn in each round.
        local_epochs: the epochs that a client trains in one round.
        fraction: the share of the clients that is drawn in each round.
        checkpoint_seconds: the least time between two checkpoints. The last round always writes one.
        all_start: whether every client takes part in the first round, whatever the `fraction`.
        by_client: whether a client moves along the `rates` only in the rounds that draw it.
    """

    rates: Sequence[float]
    seed: int
    local_epochs: int = 1
    fraction: float = 1.0
    checkpoint_seconds: float = 60.0
    all_start: bool = False
    by_client: bool = False

    def drawn(self, clients: Sequence[str], round_number: int) -> list[str]:
        """The clients of this round."""
        return select(clients, 1.0 if self.all_start and round_number == 1 else self.fraction, self.seed, round_number)


def run_rounds(
    server: Coordinator,
    transport: Transport,
    schedule: Schedule,
    checkpoint: Path,
    watch: Callable[[Round], Round] = dict,
) -> list[Round]:
    """Train to the last round, from the checkpoint if there is one, and return the record of every round.

    All randomness is a function of the seed, the round and the client, so a checkpoint needs to hold none.
    `watch` sees each round's record, and returns it with whatever it adds.
    """
    rounds = len(schedule.rates)
    if checkpoint.exists():
        history = restore_checkpoint(server, transport, checkpoint)
        log.info(f"Found {len(history)} of {rounds} rounds done in {checkpoint.parent}")
    else:
        history = []
        _save(server, transport, history, checkpoint)

    earlier = range(1, len(history) + 1) if schedule.by_client else ()
    turns = Counter(client for number in earlier for client in schedule.drawn(transport.clients, number))
    saved = time.monotonic()
    remaining = range(len(history) + 1, rounds + 1)
    for number in progress("Training", "round", remaining, initial=len(history), total=rounds):
        orders = {"round": number, "lr": schedule.rates[number - 1], "epochs": schedule.local_epochs}
        drawn = schedule.drawn(transport.clients, number)
        selected = _replacing(transport.away, drawn, transport.clients, schedule.seed, number)
        own = {client: {"lr": schedule.rates[turns[client]]} if schedule.by_client else {} for client in selected}
        turns.update(drawn)
        server.start(number)
        uploads = transport.call(
            "fit", {client: Message(server.send(client), orders | own[client]) for client in selected}
        )
        if not uploads:
            raise UserError(f"no client answered in round {number}; run the same command to carry on")
        server.merge(uploads)
        history.append(watch(_record(orders, uploads)))
        if "loss" in history[-1]:
            log.debug(f"round {number}/{rounds}: loss {history[-1]['loss']:.4f}, rate {orders['lr']:.3g}")
        if number == rounds or time.monotonic() - saved >= schedule.checkpoint_seconds:
            _save(server, transport, history, checkpoint)
            saved = time.monotonic()
    transport.call("save", dict.fromkeys(transport.clients, Message()))  # lets clients drop the checkpoint before last
    return history


def rounds_done(checkpoint: Path) -> int:
    """The number of finished rounds that the checkpoint records, or 0 if the file does not exist."""
    return len(read_tensors(checkpoint)[1]["history"]) if checkpoint.exists() else 0


def write_checkpoint(checkpoint: Path, server: Coordinator, history: list[Round], clients: dict[str, int]) -> None:
    """`clients` gives, for each client, the round after which it stored its state."""
    write_tensors(checkpoint, server.state(), {"history": history, "clients": clients})


def select(clients: Sequence[str], fraction: float, seed: int, round_number: int) -> list[str]:
    """The clients drawn for this round: at least one."""
    count = max(1, round(fraction * len(clients)))
    return sorted(generator(seed, "selection", round_number).choice(sorted(clients), count, replace=False).tolist())


def _replacing(away: list[str], selected: list[str], clients: list[str], seed: int, round_number: int) -> list[str]:
    """The selection, with other clients in place of those that are offline.

    The draw follows from the seed, so a round that drew only offline clients would otherwise fail at every attempt.
    """
    if not away:
        return selected
    spare = generator(seed, "stand-ins", round_number).permutation(sorted({*clients} - {*selected, *away})).tolist()
    return sorted(spare.pop() if client in away and spare else client for client in selected)


def _record(orders: dict[str, Any], uploads: dict[str, Message]) -> Round:
    reports = [upload.values for upload in uploads.values()]
    losses = [(report["loss"], report["examples"]) for report in reports if "loss" in report]  # a site sends no loss
    logged = defaultdict(list)
    for report in reports:
        for name, value in report.get("logged", {}).items():
            logged[name].append((value, report["examples"]))
    return {
        "round": orders["round"],
        "lr": orders["lr"],
        **({"loss": _mean(losses)} if losses else {}),
        **({"logged": {name: _mean(values) for name, values in logged.items()}} if logged else {}),
        "clients": len(uploads),
        "bytes": sum(tensor.nbytes for upload in uploads.values() for tensor in upload.tensors.values()),
    }


def _mean(weighted: list[tuple[float, int]]) -> float | None:
    """The weighted mean, or None if it is not finite, since JSON has no such number."""
    mean = sum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted)
    return mean if math.isfinite(mean) else None


def _save(server: Coordinator, transport: Transport, history: list[Round], checkpoint: Path) -> None:
    """The server's file is written last and names each client's file, so a kill at any moment leaves a whole set."""
    replies = transport.call("save", dict.fromkeys(transport.clients, Message()))
    clients = {client: reply.values["round"] for client, reply in replies.items()}
    write_checkpoint(checkpoint, server, history, clients)


def restore_checkpoint(server: Coordinator, transport: Transport, checkpoint: Path) -> list[Round]:
    """Put the server and the clients back as the checkpoint has them, and return the rounds done."""
    state, record = read_tensors(checkpoint)
    server.restore(state, len(record["history"]))
    transport.call("restore", {client: Message(values={"round": at}) for client, at in record["clients"].items()})
    return record["history"]
