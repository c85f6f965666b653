"""Finding the running server, and talking to it."""

import contextlib
import json
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

from lungfish.cli.flags import Flags, flag
from lungfish.errors import StartupError
from lungfish.message import Json
from lungfish.service.definition import KEY_FILE
from lungfish.supervision.listener import url_of

if TYPE_CHECKING:
    from http.client import HTTPResponse

Url = Annotated[str | None, flag("--url", "URL", "The server. Default: the one that uses the home folder.")]

_SERVER_FILE = "server.json"
_SILENCE_SECONDS = 600  # The server sends keep-alives far more often.


class NoServerError(StartupError):
    """Nothing listens at the server's address."""


class RequestError(StartupError):
    """The server has refused a request, or ended it early."""

    def __init__(self, error: Json) -> None:
        super().__init__(error["message"])
        self.code = error["code"]


@contextlib.contextmanager
def publishing(home: Path, key_file: Path | None, log_file: Path | None = None) -> Iterator[Callable[[str], None]]:
    """Gives a function that tells other commands this server's URL, until the block is left."""

    def publish(url: str) -> None:
        files = {"key_file": key_file and str(key_file), "log_file": log_file and str(log_file)}
        record = {"version": 1, "url": url, "pid": os.getpid(), **files}
        with contextlib.suppress(OSError):  # A full disk is no reason not to serve.
            if published(home) != record:  # After a restart, a command may be reading it.
                (home / _SERVER_FILE).write_text(json.dumps(record))

    try:
        yield publish
    finally:
        if published(home).get("pid") == os.getpid():
            (home / _SERVER_FILE).unlink(missing_ok=True)


def published(home: Path) -> Json:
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

    def record(self, home: Path) -> Json:
        """What this server has published there. Empty if it does not run from that home."""
        record = published(home)
        return record if record and _address(record["url"]) == _address(self.url) else {}

    def elsewhere(self, home: Path) -> StartupError:
        return StartupError(
            f"The server at {self.url} is not running from {home}, or is still starting. "
            "Run this on its machine or in its container, with its --home."
        )

    def get(self, route: str, timeout: float = 10) -> Any:
        return self._json(route, None, timeout)

    def post(self, route: str, body: Json, timeout: float | None = 10) -> Any:
        return self._json(route, body, timeout)

    def events(self, route: str, body: Json) -> Generator[Json]:
        """Those of a stream in OpenAI's dialect. Closing this ends the request."""
        with self._answer(route, body, _SILENCE_SECONDS) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RequestError(event["error"])
                    yield event
        raise self._lost()

    def _json(self, route: str, body: Json | None, timeout: float | None) -> Any:
        with self._answer(route, body, timeout) as response:
            content = response.read()
        try:
            return json.loads(content)
        except ValueError:
            raise self._foreign(route, response.status) from None

    @contextlib.contextmanager
    def _answer(self, route: str, body: Json | None, timeout: float | None) -> Iterator["HTTPResponse"]:
        """`http.client` imports quickly, and neither follows a redirect nor uses a proxy."""
        from http.client import HTTPConnection, HTTPException, HTTPSConnection

        parts = urlsplit(self.url)
        connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        headers = {"content-type": "application/json"} | ({"x-api-key": self.key} if self.key else {})
        content = body and json.dumps(body, ensure_ascii=False).encode(errors="replace")
        response = None
        try:
            with contextlib.closing(connect(parts.netloc, timeout=timeout)) as connection:
                connection.request("POST" if content else "GET", parts.path + route, content or None, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._refusal(route, response.status, response.read())
                    yield response
        except (OSError, HTTPException, ValueError) as error:
            if response:
                raise self._lost() from None
            cause = getattr(error, "strerror", None) or type(error).__name__
            kind = NoServerError if isinstance(error, ConnectionRefusedError) else StartupError
            raise kind(
                f"No server answers at {self.url} ({cause}). Start one with `lungfish serve`, or name it with --url."
            ) from None

    def _refusal(self, route: str, status: int, content: bytes) -> StartupError:
        if status == 401:
            problem = "refused the key" if self.key else "needs its key"
            return StartupError(f"The server at {self.url} {problem}. Set LUNGFISH_API_KEY, or pass --api-key.")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return RequestError(json.loads(content)["error"])
        return self._foreign(route, status)

    def _foreign(self, route: str, status: int) -> StartupError:
        return StartupError(f"{self.url}{route} answered {status}, and not as Lungfish does. Check --url.")

    def _lost(self) -> StartupError:
        return StartupError(f"The server at {self.url} went away in the middle of its answer. See `lungfish logs`.")


def _address(url: str) -> tuple[str | None, int | None]:
    parts = urlsplit(url)
    return "127.0.0.1" if parts.hostname == "localhost" else parts.hostname, parts.port


def _normalise(url: str) -> str:
    """Takes a URL as it is written for an SDK, or with no scheme."""
    url = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise StartupError(f"--url {url!r} is not a server's URL. Write it like http://127.0.0.1:8686.")
