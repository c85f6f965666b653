"""Opens a connection between a server and a worker.

Each side proves that it knows the secret, by an HMAC over both sides' fresh challenges. Until then only fields of a
fixed size are read, and nothing is parsed. Versions come next, since messages differ between them.
"""

import hmac
import re
import secrets
import socket

import trio
from pydantic import TypeAdapter

from lungfish.build import versions
from lungfish.errors import StartupError
from lungfish.messages.worker import DEFAULT_PORT, Opening

TIMEOUT_SECONDS = 10.0

_GREETING = b"lungfish worker 1"
_CHALLENGE = _PROOF = 32
_VERSIONS = 128
_LONGEST_OPENING = 1 << 20


class PeerRefusedError(StartupError):
    """The other side was reached, and trying again would give the same answer."""


def split_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text)
    if not match or not 0 < (port := int(match[3] or DEFAULT_PORT)) < 65536:
        raise StartupError(
            f"{text!r} is not a worker's address. Write it like studio.local or 10.0.0.2:{DEFAULT_PORT}."
        )
    return match[1] or match[2], port


async def dial(worker: str, secret: bytes, opening: Opening) -> trio.SocketStream:
    """Raises OSError if the worker cannot be reached just now."""
    with trio.move_on_after(TIMEOUT_SECONDS):
        try:
            stream = await trio.open_tcp_stream(*split_address(worker))
        except UnicodeError as error:
            raise OSError("it is not a host name") from error
        try:
            await _greet_worker(stream, worker, secret)
            body = opening.model_dump_json().encode()
            await _send(stream, len(body).to_bytes(4, "little") + body)
        except BaseException:
            stream.socket.close()
            raise
        return stream
    raise TimeoutError("no answer came")


async def _greet_worker(stream: trio.SocketStream, worker: str, secret: bytes) -> None:
    ours = secrets.token_bytes(_CHALLENGE)
    if await receive(stream, len(_GREETING)) != _GREETING:
        raise PeerRefusedError(f"{worker} is not a Lungfish worker. Give the port that `lungfish worker` printed.")
    challenges = await receive(stream, _CHALLENGE) + ours
    await _send(stream, ours + _proof(secret, b"server", challenges))
    if not hmac.compare_digest(await receive(stream, _PROOF), _proof(secret, b"worker", challenges)):
        raise PeerRefusedError(f"The worker {worker} has another secret. Copy the same secret file to both machines.")
    if (theirs := await _swap_versions(stream)) != versions():
        raise PeerRefusedError(
            f"The worker {worker} has {theirs}, and this machine {versions()}. Install the same on both."
        )


async def answer(stream: trio.SocketStream, secret: bytes) -> Opening:
    """The worker's side of `dial`."""
    with trio.move_on_after(TIMEOUT_SECONDS):
        ours = secrets.token_bytes(_CHALLENGE)
        await _send(stream, _GREETING + ours)
        challenges = ours + await receive(stream, _CHALLENGE)
        if not hmac.compare_digest(await receive(stream, _PROOF), _proof(secret, b"server", challenges)):
            # A peer without the secret gets no proof to test guesses against.
            await _send(stream, bytes(_PROOF))
            raise PeerRefusedError("it has another secret")
        await _send(stream, _proof(secret, b"worker", challenges))
        if (theirs := await _swap_versions(stream)) != versions():
            raise PeerRefusedError(f"it has {theirs}, and this machine {versions()}")
        size = min(int.from_bytes(await receive(stream, 4), "little"), _LONGEST_OPENING)
        return TypeAdapter(Opening).validate_json(await receive(stream, size))
    raise TimeoutError("it did not finish the handshake")


def detach(stream: trio.SocketStream) -> socket.socket:
    return socket.socket(fileno=stream.socket.detach())


async def receive(stream: trio.SocketStream, size: int) -> bytes:
    """Never reads further, since what follows belongs to a link."""
    data = b""
    while len(data) < size:
        if not (more := await stream.socket.recv(size - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return data


async def _send(stream: trio.SocketStream, data: bytes) -> None:
    while data:
        data = data[await stream.socket.send(data) :]


def _proof(secret: bytes, speaker: bytes, challenges: bytes) -> bytes:
    return hmac.digest(secret, speaker + challenges, "sha256")


async def _swap_versions(stream: trio.SocketStream) -> str:
    await _send(stream, versions().encode()[:_VERSIONS].ljust(_VERSIONS))
    return (await receive(stream, _VERSIONS)).decode(errors="replace").strip()
