"""Finding the running server, and talking to it."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from lungfish.cli.flags import Flags, flag
from lungfish.errors import StartupError
from lungfish.service.definition import KEY_FILE
from lungfish.supervision.listener import url_of

Url = Annotated[str | None, flag("--url", "URL", "The server. Default: the one that uses the home folder.")]

_SERVER_FILE = "server.json"


@contextlib.contextmanager
def publishing(home: Path, key_file: Path | None) -> Iterator[Callable[[str], None]]:
    """Gives a function that tells other commands this server's URL, until the block is left."""

    def publish(url: str) -> None:
        record = {"version": 1, "url": url, "pid": os.getpid(), "key_file": key_file and str(key_file)}
        with contextlib.suppress(OSError):  # A full disk is no reason not to serve.
            if published(home) != record:  # After a restart, a command may be reading it.
                (home / _SERVER_FILE).write_text(json.dumps(record))

    try:
        yield publish
    finally:
        if published(home).get("pid") == os.getpid():
            (home / _SERVER_FILE).unlink(missing_ok=True)


def published(home: Path) -> dict[str, Any]:
    """Empty unless the server that wrote it is alive."""
    try:
        record = dict(json.loads((home / _SERVER_FILE).read_bytes()))
        os.kill(record["pid"], 0)
    except (OSError, ValueError, TypeError, KeyError):
        return {}
    return record


@dataclass(frozen=True)
class ServerClient:
    url: str
    key: str | None = field(default=None, repr=False)

    @staticmethod
    def find(home: Path, url: str | None = None, key: str | None = None) -> "ServerClient":
        """The server at `url`, or else this home's. A key from the home's files goes only to the home's server."""
        if url:
            return ServerClient(_normalise(url), key)
        record = published(home)
        try:
            flags = Flags.of_home(home, api_key=key)
        except StartupError:
            if not record:
                raise
            flags = Flags(api_key=key)  # The server goes on while models.toml has a mistake.
        key = flags.key()
        if key is None:
            with contextlib.suppress(StartupError):
                key = Flags(api_key_file=Path(record.get("key_file") or home / KEY_FILE)).key()
        return ServerClient(record.get("url") or url_of(flags.host, flags.port), key)

    def get(self, route: str, timeout: float = 10) -> Any:
        """The route's JSON. `http.client` imports quickly, and neither follows a redirect nor uses a proxy."""
        from http.client import HTTPConnection, HTTPException, HTTPSConnection

        parts = urlsplit(self.url)
        connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        try:
            with contextlib.closing(connect(parts.netloc, timeout=timeout)) as connection:
                connection.request("GET", parts.path + route, headers={"x-api-key": self.key} if self.key else {})
                response = connection.getresponse()
                body = response.read()
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise StartupError(
                f"No server answers at {self.url} ({cause}). Start one with `lungfish serve`, or name it with --url."
            ) from None
        if response.status == 401:
            problem = "refused the key" if self.key else "needs its key"
            raise StartupError(f"The server at {self.url} {problem}. Set LUNGFISH_API_KEY, or pass --api-key.")
        if response.status == 200:
            with contextlib.suppress(ValueError):
                return json.loads(body)
        raise StartupError(f"{self.url}{route} answered {response.status}, and not as Lungfish does. Check --url.")


def _normalise(url: str) -> str:
    """Takes a URL as it is written for an SDK, or with no scheme."""
    url = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise StartupError(f"--url {url!r} is not a server's URL. Write it like http://127.0.0.1:8686.")
