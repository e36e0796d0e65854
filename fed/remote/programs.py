"""Flower's programs as fedprompt runs them: `python -m fed.remote.programs NAME FLAGS`. None of them loads torch.

Flower itself starts no app, since both sides pass `--isolation process`. The server starts its own, and a site runs the
relay that is installed on it.
"""

import logging
import os
import signal
import sys
import time
from importlib.metadata import entry_points
from pathlib import Path
from queue import Queue
from threading import Thread

from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.exit import ExitCode, flwr_exit
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.runtime import run_serverapp
from flwr.supernode import start_client_internal
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fed.remote import relay
from fed.remote.addresses import ON_SOCKET
from fed.remote.bundle import app_files
from fed.remote.confinement import confine, replace
from fed.remote.processes import REFUSAL, ROUTES, UNSENT
from fed.utils.errors import UserError
from fed.utils.files import write_bytes

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.3


def main(name: str, *flags: str) -> None:
    """Run one of Flower's commands, or "server-app", whose one flag is the server's certificate if it has one."""
    confine(_home() / ROUTES, _refusal)
    sys.argv = [name, *flags]
    if name == "server-app":
        certificate = Path(flags[0]).read_bytes() if flags else None
        token = _await_task(TaskType.SERVER_APP, certificate)
        run_serverapp(ON_SOCKET, Queue(), token, not certificate, certificate, runtime_dependency_install=False)
    elif name == "flower-supernode":
        replace(start_client_internal, "get_fused_config_from_fab", _check_app)
        _note_sent_replies()
        Thread(target=_run_installed_relay, daemon=True).start()
        _command(name)
        flwr_exit(ExitCode.SUCCESS)  # after an error the command returns, and would leave its routes running
    else:
        _command(name)


def _command(name: str) -> None:
    entry_points(group="console_scripts")[name].load()()


def _home() -> Path:
    return Path(os.environ["FLWR_HOME"])


def _refusal(sent: str) -> UserError:
    """An error for what the other machine sent. It is also left in a file, from which a site's command reports it."""
    write_bytes(_home() / REFUSAL, sent.encode())
    return UserError(f"refused {sent}")


def _check_app(bundle: bytes, run: Run) -> dict[str, object]:
    """Refuse any app but ours. It takes the place of the first function that would open the server's bundle."""
    if bundle != build_fab_from_files(app_files())[0] or run.primary_task_type == TaskType.AGENT_APP:
        raise _refusal("another app than the one that is installed here")
    return {}


def _note_sent_replies() -> None:
    push_messages = vars(start_client_internal)["_push_messages"]

    def push_and_note(**arguments: object) -> None:
        push_messages(**arguments)
        (_home() / UNSENT).unlink(missing_ok=True)

    replace(start_client_internal, "_push_messages", push_and_note)


def _run_installed_relay() -> None:
    """Answer each message with this install's ClientApp. The server's bundle is never unpacked or imported."""
    try:
        while True:
            with _client(None, RuntimeTokenHttpInterceptor(_await_task(TaskType.CLIENT_APP))) as client:
                heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
                heartbeat.start()
                message, context, _, _ = pull_task_input(client)
                (_home() / UNSENT).touch()
                push_message(client, relay.site(message, context), context)
                heartbeat.stop()
                push_task_output(client, context, SubStatus.COMPLETED, "")
    except Exception:  # its text stays here, since it could name the site's files
        log.exception("The relay failed")
        os.kill(os.getpid(), signal.SIGTERM)  # the site's command joins again, and the server repeats its message


def _await_task(kind: TaskType, certificate: bytes | None = None) -> str:
    """Wait until Flower has a task of this kind, and return the token for it."""
    while not (_home() / ROUTES).exists():
        time.sleep(_POLL_SECONDS)
    with _client(certificate) as client:
        while not (token := client.AcquireTask(AcquireTaskRequest(supported_task_types=[kind])).token):
            time.sleep(_POLL_SECONDS)
    return token


def _client(certificate: bytes | None, *interceptors: RuntimeTokenHttpInterceptor) -> RuntimeHttpClient:
    return RuntimeHttpClient.from_server_address(
        ON_SOCKET, not certificate, certificate, interceptors, retry_invoker=make_simple_http_retry_invoker()
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
