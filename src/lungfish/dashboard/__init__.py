"""The dashboard's files. They hold nothing private, so they are served without a key."""

import functools
from dataclasses import dataclass
from pathlib import Path

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Nothing loads from outside, and the browser refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


@dataclass(frozen=True)
class Asset:
    body: bytes
    headers: dict[str, str]


@functools.cache
def assets() -> dict[str, Asset]:
    headers = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return {
        file.name: Asset(file.read_bytes(), {"Content-Type": f"{_TYPES[file.suffix]}; charset=utf-8", **headers})
        for file in Path(__file__).parent.iterdir()
        if file.suffix in _TYPES
    }
