"""The listening socket. It belongs to the supervisor, so connections wait in its backlog while the front restarts."""

import errno
import ipaddress
import os
import resource
import socket
from collections.abc import Iterable
from contextlib import suppress

from lungfish import macos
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
        if port and macos.is_mac():
            _refuse_overlap(family, str(address[0]), port)
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except UnicodeError as error:
        raise StartupError(f"{host!r} is not a host name or address. Check --host.") from error
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use on {host}. Stop what holds it, or pass --port.") from error
        # At boot, an interface may get its address after the server has started.
        kind = TooEarlyError if error.errno == errno.EADDRNOTAVAIL else StartupError
        raise kind(f"Cannot listen on {host!r} port {port}: {error.strerror}. Check --host and --port.") from error


def _refuse_overlap(family: socket.AddressFamily, host: str, port: int) -> None:
    """With SO_REUSEADDR, which a quick restart needs, macOS lets one address and the wildcard share a port.

    One of the two programs would lose its clients to the other. Binding the same address twice does fail.
    """
    wildcard, loopback = ("0.0.0.0", "127.0.0.1") if family == socket.AF_INET else ("::", "::1")
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        try:
            probe.bind((loopback if host == wildcard else wildcard, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(host: str, port: int) -> str:
    """Where this machine reaches a server that listens there."""
    return "http://" + address_of({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
