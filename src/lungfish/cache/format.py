"""One entry as one safetensors file. docs/prompt-cache.md describes it, and a test pins it.

The header is built here, not by the safetensors library, because the tensors arrive as one run of bytes that should
be neither split nor copied.
"""

import json
import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

import xxhash

from lungfish.messages.bulk import Packed, Tensor
from lungfish.messages.entry import BLOCK, Entry

FORMAT_VERSION = 1

_FORMAT = "lungfish-prompt-cache"
_LENGTH = struct.Struct("<Q")
_MAX_HEADER = 16 << 20
_BLANK_CHECKSUM = "0" * 32


class DamagedError(Exception):
    """A file is cut short, overwritten, or not what its name says."""


class NewerFormatError(Exception):
    """A later release wrote this file."""


@dataclass(frozen=True)
class Header:
    raw: bytes
    setup: str
    entry: Entry
    payload_size: int
    checksum: str


def encode_header(packed: Packed) -> bytes:
    """All of the file that comes before `packed.payload`."""
    fields: dict[str, object] = {
        "__metadata__": {
            "format": _FORMAT,
            "version": str(FORMAT_VERSION),
            "checksum": _BLANK_CHECKSUM,
            "setup": packed.setup,
            "entry": packed.entry.model_dump_json(),
            "outline": json.dumps(packed.outline, separators=(",", ":")),
        }
    }
    offset = 0
    for tensor in packed.tensors:
        end = offset + tensor.size
        fields[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offset, end)}
        offset = end
    raw = json.dumps(fields, separators=(",", ":")).encode()
    raw += b" " * (-len(raw) % 8)
    raw = raw.replace(_BLANK_CHECKSUM.encode(), _checksum(raw, packed.payload).encode(), 1)
    return _LENGTH.pack(len(raw)) + raw


def read_header(file: BinaryIO, setup: str, key: str) -> Header:
    """Checks all that can be checked without reading the tensors."""
    size = os.fstat(file.fileno()).st_size
    try:
        [length] = _LENGTH.unpack(file.read(_LENGTH.size))
        if length > min(_MAX_HEADER, size):
            raise DamagedError("it has no safetensors header")
        header = _parse(file.read(length))
    except (struct.error, ValueError, ArithmeticError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError("its header is not that of a cache entry") from error
    if (header.setup, header.entry.key) != (setup, key):
        raise DamagedError("it holds another entry than its name says")
    if size != (expected := _LENGTH.size + length + header.payload_size):
        raise DamagedError(f"it has {size} bytes, not {expected}")
    return header


def read_entry(file: BinaryIO, setup: str, key: str) -> Packed:
    header = read_header(file, setup, key)
    payload = file.read(header.payload_size)
    blank = header.raw.replace(header.checksum.encode(errors="replace"), _BLANK_CHECKSUM.encode(), 1)
    if _checksum(blank, payload) != header.checksum:
        raise DamagedError("its checksum is wrong")
    fields = json.loads(header.raw)
    outline = json.loads(fields.pop("__metadata__")["outline"])
    tensors = tuple(
        Tensor(name=name, dtype=it["dtype"], shape=it["shape"], size=it["data_offsets"][1] - it["data_offsets"][0])
        for name, it in sorted(fields.items(), key=lambda item: item[1]["data_offsets"])
    )
    return Packed(setup=setup, entry=header.entry, tensors=tensors, outline=outline, payload=payload)


def _parse(raw: bytes) -> Header:
    fields: dict[str, Any] = json.loads(raw)
    metadata = fields.pop("__metadata__")
    if metadata["format"] != _FORMAT or (version := int(metadata["version"])) < 1:
        raise DamagedError("it is not a cache entry")
    if version > FORMAT_VERSION:
        raise NewerFormatError(f"it has format {version}, and this release reads up to {FORMAT_VERSION}")
    entry = Entry.model_validate_json(metadata["entry"])
    # The index takes entries from headers alone, before any checksum is verified.
    lengths = (BLOCK,) if entry.kind == "block" else range(BLOCK)
    if entry.start < 0 or entry.start % BLOCK or entry.end - entry.start not in lengths:
        raise DamagedError("its positions are impossible")
    payload_size = max((int(tensor["data_offsets"][1]) for tensor in fields.values()), default=0)
    return Header(raw, metadata["setup"], entry, payload_size, str(metadata["checksum"]))


def _checksum(blank_header: bytes, payload: bytes) -> str:
    digest = xxhash.xxh3_128(blank_header)
    digest.update(payload)
    return digest.hexdigest()
