"""The listening socket. It belongs to the supervisor, so connections wait in its backlog while the front restarts."""

import errno
import ipaddress
import os
import resource
import socket
from collections.abc import Iterable
from contextlib import suppress

from lungfish.errors import StartupError, TooEarlyError
from lungfish.settings import Settings

BACKLOG = 1024
SPARE_CONNECTIONS = 1024  # Besides one for each place in the queue.

_OTHER_DESCRIPTORS = 512


class Sockets:
    """What a front starts with: the listener, and the connections that the front before a restart left open."""

    def __init__(self, listener: socket.socket, descriptors: Iterable[int] = ()) -> None:
        self.listener = listener
        self.connections: list[socket.socket] = []
        for descriptor in descriptors:
            self.keep(descriptor)

    def keep(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        # The family is given, since a connection that was reset may no longer tell it.
        self.connections.append(socket.socket(self.listener.family, socket.SOCK_STREAM, 0, descriptor))

    def release(self) -> None:
        """Closes this process's copy of each connection, once a front has its own."""
        while self.connections:
            self.connections.pop().close()


def allow_connections(settings: Settings) -> int:
    """Gives how many may be open, and raises the limit on descriptors to suit. macOS starts a process with 256."""
    connections = settings.max_queued_requests + SPARE_CONNECTIONS
    wanted = connections + _OTHER_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    return connections


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # Clients given a name such as localhost all try IPv4, and only some try IPv6.
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except UnicodeError as error:
        raise StartupError(f"{host!r} is not a host name or address. Check --host.") from error
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use on {host}. Stop what holds it, or pass --port.") from error
        # At boot, an interface may get its address after the server has started.
        kind = TooEarlyError if error.errno == errno.EADDRNOTAVAIL else StartupError
        raise kind(f"Cannot listen on {host!r} port {port}: {error.strerror}. Check --host and --port.") from error


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(host: str, port: int) -> str:
    """Where this machine reaches a server that listens there."""
    return "http://" + address_of({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
