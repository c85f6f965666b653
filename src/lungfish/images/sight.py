"""Whether a model can see here. It reads the model's files, and imports nothing of the extra."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from safetensors import SafetensorError, safe_open

from lungfish.images.families import FAMILIES, Family
from lungfish.message import Json
from lungfish.model_files import WEIGHT_FILES, once_per_version

_CHOOSE = "Choose a model that sees, such as Qwen3.5-9B, gemma-4-e4b or SmolVLM-256M-Instruct."
_INSTALL = "Install the extra with `pip install 'lungfish[vlm]'`, and run `lungfish restart`."
_DOWNLOAD = "Download a conversion that has it."


@dataclass(frozen=True)
class Blind:
    cause: str  # A clause that the model and its user read.
    advice: str


@dataclass(frozen=True)
class Sight:
    family: Family
    numbers: dict[str, int]  # How many the tower's tensors hold of each type, as safetensors names it.


def sight_of(folder: Path) -> Sight | Blind:
    try:
        config = _read(folder / "config.json")
        if not (kind := FAMILIES.get(str(config.get("model_type")))) or not config.get("vision_config"):
            return Blind("this model reads text only", _CHOOSE)
        if not (numbers := _tower_numbers(folder, kind)):
            return Blind("these weights have no vision tower", _DOWNLOAD)
        processor = _read(folder / "preprocessor_config.json")
        family = kind(config, processor | _read(folder / "processor_config.json").get("image_processor", {}))
        family.framing(640, 480)  # Sizes that make no sense fail here, and not on a request.
    except (OSError, SafetensorError, ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
        return Blind(f"this model's files do not say how it reads images ({error!r})", _DOWNLOAD)
    if not (find_spec("mlx_vlm") and find_spec("PIL")):
        return Blind("the server is installed without support for images", _INSTALL)
    return Sight(family, numbers)


def sees(folder: Path) -> bool:
    return isinstance(sight_of(folder), Sight)


def _read(file: Path) -> Json:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _tower_numbers(folder: Path, kind: type[Family]) -> dict[str, int]:
    """From the files' headers. A conversion for text alone often keeps the tower's config."""
    return dict(sum((_numbers_in(path, kind) for path in folder.glob(WEIGHT_FILES)), Counter()))


@once_per_version
def _numbers_in(path: Path, kind: type[Family]) -> Counter[str]:
    numbers: Counter[str] = Counter()
    with safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118  (it is no mapping)
            if not kind.modules.isdisjoint(name.split(".")):
                tensor = file.get_slice(name)
                numbers[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return numbers
