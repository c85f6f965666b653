"""Where an MTP head lies: in a folder of its own, or among the tensors of a checkpoint."""

import json
from contextlib import suppress
from pathlib import Path

from lungfish.model_files import WEIGHT_FILES, once_per_version

HEAD_TYPE = "qwen3_5_mtp"  # The `model_type` of a head that is shipped apart.
HEAD_FAMILIES = ("qwen3_5", "qwen3_5_moe")  # Qwen3.6 and 3.8 have these types too.

_PREFIXES = ("mtp.", "language_model.mtp.")
_LONGEST_HEADER = 100_000_000  # The format's own limit.


def head_tensors(folder: Path) -> dict[Path, dict[str, int]]:
    """The bytes of each of a checkpoint's MTP tensors, by file. A file that cannot be read has none.

    It goes by the headers, since a conversion that drops the head often keeps the original's index.
    """
    found = {}
    for file in sorted(folder.glob(WEIGHT_FILES)):
        with suppress(OSError, ValueError):
            if tensors := _head_tensors(file):
                found[file] = tensors
    return found


@once_per_version
def _head_tensors(file: Path) -> dict[str, int]:
    return {name: size for name, size in tensor_sizes(file).items() if name.startswith(_PREFIXES)}


def tensor_sizes(file: Path) -> dict[str, int]:
    """Raises ValueError if it is not a whole safetensors file."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        data = file.stat().st_size - 8 - length
        if length > _LONGEST_HEADER or data < 0:
            raise ValueError("it has no safetensors header")
        try:
            header = json.loads(stream.read(length))
            spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
            sizes = {name: int(end - start) for name, (start, end) in spans.items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError("its header is damaged") from None
    if sum(sizes.values()) > data:
        raise ValueError(f"it has {data} of its {sum(sizes.values())} bytes of tensors")
    return sizes
