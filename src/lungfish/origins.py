"""The patterns of `--allow-origin` and `--allow-host`: reading them as people write them, and matching them."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

ANY = "*"
_OPAQUE = "null"  # The origin of a local file, and of a sandboxed frame on any site.
_WEB_PORTS = {"http": "80", "https": "443"}
_URL = re.compile(
    r"(?:(?P<scheme>[a-z][a-z0-9+.-]*)://)?(?P<host>\[[0-9a-f:.]+\]|[^\s:/?#@\[\]]*)"
    r"(?::(?P<port>[0-9]{1,5}|\*))?(?P<path>[/?#].*)?"
)
_NAME = re.compile(r"\*|(\*\.)?[a-z0-9_+-]+(\.[a-z0-9_+-]+)*\.?")


@dataclass(frozen=True)
class _Url:
    scheme: str
    host: str
    port: str  # Empty for the scheme's own.
    path: str

    @staticmethod
    def split(text: str) -> "_Url | None":
        if not (match := _URL.fullmatch(text.lower())):
            return None
        scheme, host, port, path = match.groups("")
        return _Url(scheme, host, "" if port == _WEB_PORTS.get(scheme) else port, path)


def parse_origin(text: str) -> str:
    """The pattern, spelt as a browser spells an origin. Raises `ValueError`."""
    if text.lower() in (ANY, _OPAQUE):
        return text.lower()
    url = _Url.split(text)
    host = url and _spelling(url.host or (ANY if url.scheme and not url.port else ""))
    if not url or not host or (url.port.isdigit() and not 0 < int(url.port) < 2**16):
        raise ValueError(
            f"{text!r} is not an origin. Write it like http://localhost:3000, http://localhost:*, "
            "https://*.example.com, app://obsidian.md or vscode-webview://*."
        )
    origin = f"{url.scheme or 'http'}://{host}:{url.port}".removesuffix(":")
    if not url.scheme:
        raise ValueError(f"{text!r} has no scheme. Write it like {origin}.")
    if url.path not in ("", "/", "/*"):
        raise ValueError(f"{text!r} has a path, which browsers do not send. To allow the whole site, write {origin}.")
    return origin


def parse_host(text: str) -> str:
    """The pattern, without the scheme or port that it may have been copied with. Raises `ValueError`."""
    url = _Url.split(text) or _Url.split(f"[{text}]")
    if not url or not (host := _spelling(url.host)):
        raise ValueError(f"{text!r} is not a host name. Write it like host.docker.internal or *.example.com.")
    return host.removesuffix(".")


def admits_strangers(pattern: str) -> bool:
    """Whether someone else's web page could match this origin or host. No page can have an app's scheme."""
    url = _Url.split(pattern)
    return pattern == _OPAQUE or (url is not None and ANY in url.host and url.scheme in ("", *_WEB_PORTS))


def origin_matches(header: str, patterns: Iterable[str]) -> bool:
    url = _Url.split(header)

    def matches(pattern: _Url | None) -> bool:
        if not url or not pattern or not url.scheme or url.scheme != pattern.scheme or url.path:
            return False
        any_port = pattern.port == ANY or (pattern.host, pattern.port) == (ANY, "")
        return _name_matches(url.host, pattern.host) and (any_port or url.port == pattern.port)

    return any(pattern in (ANY, header) or matches(_Url.split(pattern)) for pattern in patterns)


def host_matches(header: str, patterns: Iterable[str]) -> bool:
    url = _Url.split(header)
    if not url or url.scheme or url.path:
        return False
    return any(_name_matches(url.host.removesuffix("."), pattern) for pattern in patterns)


def _name_matches(name: str, pattern: str) -> bool:
    return name.endswith(pattern.removeprefix(ANY)) if pattern.startswith(ANY) else name == pattern


def _spelling(host: str) -> str | None:
    """As it goes in a header. None if it is no name or address."""
    try:
        if host.startswith("["):
            return f"[{ipaddress.IPv6Address(host[1:-1])}]"
        host = host if host.isascii() else host.encode("idna").decode()
    except ValueError:
        return None
    return host if _NAME.fullmatch(host) else None
