"""Checks the images that one model is sent, and shrinks large ones. Any number of threads may use it.

An agent sends every image again with each turn, so what decoding showed of one is remembered.
"""

import base64
import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from hashlib import blake2b

from lungfish.images import pixels
from lungfish.images.errors import BadImageError
from lungfish.images.families import LARGEST_PASSED_ON, Family, Framing

REMEMBERED_BYTES = 128 * 2**20
_ENTRY_BYTES = 1024

_one_large = threading.Lock()  # Decoding one can take most of a gigabyte.


@dataclass(frozen=True)
class Picture:
    digest: str
    file: bytes
    framing: Framing
    large: bool


class Inspector:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._settings = json.dumps(family.processor, sort_keys=True).encode()
        self._lock = threading.Lock()
        # By digest: a smaller file, an empty one if the image's own will do, or what is wrong with it.
        self._verdicts: OrderedDict[str, bytes | str] = OrderedDict()
        self._bytes = 0

    def open(self, data: str) -> Picture:
        """From base64, reading only the header. Raises BadImageError."""
        try:
            file = base64.b64decode(data.replace("-", "+").replace("_", "/") + "==")  # Of any alphabet and padding.
        except ValueError:
            raise BadImageError("it is not valid base64") from None
        width, height = pixels.upright_size(file)
        framing = self._family.framing(width, height)
        digest = blake2b(self._settings + repr(framing.size).encode(), digest_size=16)
        digest.update(file)
        return Picture(digest.hexdigest(), file, framing, large=width * height > LARGEST_PASSED_ON)

    def file_for_runner(self, picture: Picture) -> bytes:
        """One that is known to decode, and so small that no stream waits for that. Raises BadImageError."""
        if (verdict := self._recall(picture.digest)) is None:
            verdict = self._judge(picture)
            self._remember(picture.digest, verdict)
        if isinstance(verdict, str):
            raise BadImageError(verdict)
        return verdict or picture.file

    def _judge(self, picture: Picture) -> bytes | str:
        try:
            if not picture.large:
                pixels.decode(picture.file)
                return b""
            with _one_large:
                return pixels.shrunk(picture.file, picture.framing.size, self._family.resample)
        except BadImageError as error:
            return str(error)

    def _recall(self, digest: str) -> bytes | str | None:
        with self._lock:
            if digest in self._verdicts:
                self._verdicts.move_to_end(digest)
            return self._verdicts.get(digest)

    def _remember(self, digest: str, verdict: bytes | str) -> None:
        with self._lock:
            if digest not in self._verdicts:
                self._verdicts[digest] = verdict
                self._bytes += _ENTRY_BYTES + len(verdict)
            while self._bytes > REMEMBERED_BYTES:
                self._bytes -= _ENTRY_BYTES + len(self._verdicts.popitem(last=False)[1])
