"""The Flower app. It only passes bytes between Flower and the fedprompt process on the same machine.

Flower starts a process for every message, so this file is sent by itself and imports neither torch nor fed.
"""

import json
import os
from contextlib import suppress
from multiprocessing.connection import Client, Listener

from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

server = ServerApp()
site = ClientApp()


@server.main()
def serve(grid: Grid, context: Context) -> None:
    """Each request may hold messages to send, and is answered with the nodes online and the replies so far."""
    awaited: set[str] = set()
    with Listener(os.environ["FEDPROMPT_SOCKET"]) as listener, listener.accept() as local, suppress(EOFError):
        while True:
            request = json.loads(local.recv_bytes())
            messages = [
                Message(_wrapped(local.recv_bytes()), node, "query", ttl=request["seconds"])
                for node in request["nodes"]
            ]
            sent = list(grid.push_messages(messages))
            awaited |= set(filter(None, sent))
            replies = list(grid.pull_messages(awaited)) if awaited else []
            answered = [reply.metadata.reply_to_message_id for reply in replies]
            awaited -= set(answered)
            local.send_bytes(
                json.dumps({"sent": sent, "answered": answered, "online": list(grid.get_node_ids())}).encode()
            )
            for reply in replies:
                local.send_bytes(_content(reply))


@site.query()
def answer(message: Message, context: Context) -> Message:
    content = b""
    with suppress(OSError, EOFError), Client(os.environ["FEDPROMPT_SOCKET"]) as local:  # an error's text would be sent
        local.send_bytes(_content(message))
        content = local.recv_bytes()
    return Message(_wrapped(content) if content else RecordDict(), reply_to=message)


def _wrapped(content: bytes) -> RecordDict:
    array = Array(dtype="uint8", shape=(len(content),), stype="safetensors", data=content)
    return RecordDict({"fedprompt": ArrayRecord({"message": array})})


def _content(message: Message) -> bytes:
    """Nothing for an error, or for what is not ours."""
    record = message.content.array_records.get("fedprompt") if message.has_content() else None
    return record["message"].data if record and "message" in record else b""
