"""`lungfish worker`."""

from pathlib import Path
from typing import Annotated

import typer

from lungfish.cli.flags import DEFAULT_HOME, NONE_LISTED, Flags, Home, MemoryBudget, Rdma, SecretFile
from lungfish.cli.serve import make_home


def worker(
    host: Annotated[
        str, typer.Option(envvar="LUNGFISH_WORKER_HOST", help="This machine's address on a network that you trust.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="LUNGFISH_WORKER_PORT", min=0, max=65535, help="0 picks a free port.")
    ] = 8687,
    model: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR",
            envvar="LUNGFISH_WORKER_MODEL",
            exists=True,
            file_okay=False,
            resolve_path=True,
            help="A folder of weights, or an adapter, that the server's name for it would not find. May be repeated.",
        ),
    ] = None,
    secret_file: SecretFile = None,
    memory_budget: MemoryBudget = None,
    rdma: Rdma = NONE_LISTED,
    trust_remote_code: Annotated[
        bool, typer.Option(envvar="LUNGFISH_TRUST_REMOTE_CODE", help="Run Python code that comes with the model.")
    ] = False,
    home: Home = DEFAULT_HOME,
) -> None:
    """Lend this machine's memory to a server on another, as replicas or shards of its model.

    The first start makes a secret, which the server needs a copy of. Traffic is not encrypted.

    Example: lungfish worker --host 10.0.0.2
    """
    from lungfish.actors import worker as actor  # Imported here to keep --help quick.
    from lungfish.cluster import secret
    from lungfish.cluster.nodes import this_node
    from lungfish.cluster.worker import Offer
    from lungfish.logs import configure_logging
    from lungfish.supervision.listener import listen, url_of

    make_home(home)
    configure_logging(Flags.of_home(home), "worker")
    if secret_file is None:
        secret_file = home / secret.FILE_NAME
        if not secret_file.exists():
            secret.create_secret(secret_file)
    node = this_node(memory_budget, rdma)
    offer = Offer(node, home, secret.read_secret(secret_file), tuple(model or ()), memory_budget, trust_remote_code)
    with listen(host, port) as listener:
        address = url_of(listener).removeprefix("http://")
        greeting = (
            f"The worker is ready at {address} with the secret in {secret_file}. Copy that file to the server, then:\n"
            f"  lungfish serve --workers {address} --shards 2"
        )
        actor.run(offer, listener, lambda: print(greeting, flush=True))
