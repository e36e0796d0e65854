"""The back end that simulates all clients in this process, on one backbone."""

from collections.abc import Mapping
from functools import partial

from fed.clip.cohorts import together
from fed.federation.client import Client
from fed.federation.messages import Message
from fed.utils.progress import progress


class InProcess:
    """Runs clients of similar size together as a cohort, whose steps share calls of the text tower.

    Which clients share a call can change the rounding. So that a resumed run equals an unbroken one, cohorts depend
    only on which clients are asked, and a cohort that was interrupted is run again in full.

    Args:
        clients: all clients, by name.
    """

    def __init__(self, clients: Mapping[str, Client]) -> None:
        self._clients = clients

    @property
    def clients(self) -> list[str]:
        return list(self._clients)

    @property
    def away(self) -> list[str]:
        """The clients that are out of reach, which in one process is none."""
        return []

    def call(self, verb: str, messages: Mapping[str, Message], label: str = "") -> dict[str, Message]:
        """Have each client answer its message, and return the replies by client name.

        Args:
            verb: the `Client` method to call, such as "fit".
            messages: the message for each client that is asked, by client name.
            label: the title of a progress bar; with none, no bar is shown.
        """
        waiting = sorted((self._clients[name] for name in messages), key=lambda client: (-client.size, client.name))
        replies: dict[str, Message] = {}
        with progress(label, "client", total=len(waiting), disable=None if label else True) as bar:
            while waiting:
                answered = waiting[0].clip.budget.retrying(partial(_ask_first_cohort, waiting, verb, messages))
                replies |= answered
                del waiting[: len(answered)]
                bar.update(len(answered))
        return {name: replies[name] for name in messages}


def _ask_first_cohort(waiting: list[Client], verb: str, messages: Mapping[str, Message]) -> dict[str, Message]:
    """The replies of as many clients from the front of `waiting` as can share a call of the text tower."""
    cohort: dict[str, Client] = {}
    room = len(waiting)
    for client in waiting:
        room = min(room, client.cohort_size(verb, messages[client.name]))
        if len(cohort) >= room:
            break
        cohort[client.name] = client
    # Replies kept from an earlier run are used only if the whole cohort has them.
    kept = {name: reply for name, client in cohort.items() if (reply := client.kept_reply(verb, messages[name]))}
    if len(kept) == len(cohort):
        return kept
    answering = [partial(getattr(client, verb), messages[name]) for name, client in cohort.items()]
    return dict(zip(cohort, together(waiting[0].clip.text, answering), strict=True))
