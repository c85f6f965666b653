"""The secret that a server and its workers share."""

import os
import secrets
from pathlib import Path

from lungfish.errors import StartupError

FILE_NAME = "cluster-secret"
_SHORTEST = 16


def read_secret(file: Path) -> bytes:
    try:
        secret = file.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise StartupError(
            f"Cannot read the workers' secret {file}: {error.strerror}. "
            f"Copy {FILE_NAME} there from a worker's home folder, or name it with --secret-file."
        ) from None
    if len(secret) < _SHORTEST:
        raise StartupError(f"The secret in {file} is under {_SHORTEST} characters. Try `openssl rand -hex 32`.")
    return secret


def secret_for(workers: tuple[str, ...], file: Path | None, home: Path) -> bytes:
    """A server with no workers needs none."""
    return read_secret(file or home / FILE_NAME) if workers else b""


def own_secret_file(home: Path) -> Path:
    """A worker's, which is made on its first start."""
    file = home / FILE_NAME
    if not file.exists():
        with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as out:
            out.write(secrets.token_hex(32) + "\n")
    return file
