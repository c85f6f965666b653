"""`lungfish worker`."""

import shlex
import socket
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

import typer

from lungfish.cli.flags import DEFAULT_HOME, NONE_LISTED, Flags, Home, MemoryBudget, Rdma, SecretFile, flag, parse_port
from lungfish.cli.serve import make_home
from lungfish.messages.worker import DEFAULT_PORT
from lungfish.supervision.listener import address_of, listen

_Host = Annotated[
    str, flag("--host", "HOST", "This machine's address on a network that you trust.", envvar="LUNGFISH_WORKER_HOST")
]
_Port = Annotated[int, flag("--port", "N", "0 picks a free port.", parse_port, envvar="LUNGFISH_WORKER_PORT")]
_MODEL_HELP = "A model, adapter or drafter that the server's name for it would not find. May be repeated."
_Folders = Annotated[
    list[Path] | None,
    flag(
        "--model", "DIR", _MODEL_HELP, envvar="LUNGFISH_WORKER_MODEL", exists=True, file_okay=False, resolve_path=True
    ),
]


def worker(
    host: _Host = "127.0.0.1",
    port: _Port = DEFAULT_PORT,
    model: _Folders = None,
    secret_file: SecretFile = None,
    memory_budget: MemoryBudget = None,
    rdma: Rdma = NONE_LISTED,
    trust_remote_code: Annotated[
        bool, typer.Option(envvar="LUNGFISH_TRUST_REMOTE_CODE", help="Run Python code that comes with the model.")
    ] = False,
    home: Home = DEFAULT_HOME,
) -> None:
    """Lend this machine's memory to a server on another.

    It runs replicas or shards of that server's model. The first start makes a secret, which the server needs a copy
    of. Traffic is not encrypted.

    Example: lungfish worker --host 10.0.0.2
    """
    from lungfish.actors import worker as actor  # Imported here to keep --help quick.
    from lungfish.cluster import secret
    from lungfish.cluster.nodes import this_node
    from lungfish.logs import configure_logging
    from lungfish.supervision.code_copy import running_from_copy
    from lungfish.supervision.worker import Worker

    make_home(home)
    flags = Flags.of_home(home, secret_file=secret_file, memory_budget=memory_budget, rdma=rdma)
    configure_logging(flags, "worker")
    secret_file = flags.secret_file or secret.own_secret_file(home)
    node, folders = this_node(flags.memory_budget, flags.rdma, home), tuple(model or ())
    this_worker = Worker(node, home, secret.read_secret(secret_file), folders, flags.memory_budget, trust_remote_code)
    with listen(host, port) as listener, running_from_copy(home):
        host, port = listener.getsockname()[:2]
        greeting = _greeting(host, port, secret_file)
        actor.run(this_worker, listener, lambda: print(greeting, flush=True))


def _greeting(host: str, port: int, secret_file: Path) -> str:
    hosts = _interfaces(host) if ip_address(host).is_unspecified else [host]
    lines = [
        f"The worker is ready at {address_of(host, port)} with the secret in {secret_file}. Copy that file to the "
        f"server, then run {'one of these' if len(hosts) > 1 else 'this'} there:",
        *(f"  lungfish serve --shards 2 --workers {shlex.quote(address_of(each, port))}" for each in hosts),
    ]
    if all(ip_address(each).is_loopback for each in hosts):
        lines.append("No other machine can reach that address. Give --host one that they can.")
    return "\n".join(lines)


def _interfaces(wildcard: str) -> list[str]:
    """This machine's addresses of that family, or else loopback's."""
    import psutil

    family, loopback = (socket.AF_INET6, "::1") if ":" in wildcard else (socket.AF_INET, "127.0.0.1")
    found = [entry.address for entries in psutil.net_if_addrs().values() for entry in entries if entry.family == family]
    # An address with a scope means nothing on another machine.
    return [each for each in found if "%" not in each and not ip_address(each).is_loopback] or [loopback]
