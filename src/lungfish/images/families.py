"""What each family of vision models makes of an image, from its size alone.

So a prompt is counted, or refused, before anything is decoded. The tests hold these rules to mlx-vlm's processors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from lungfish.message import Json

# Qwen's own limit is four times this, where one image's attention in the tower would take minutes.
MOST_TOKENS = 4096
LARGEST_PASSED_ON = 2048 * 2048  # Pixels. Admission shrinks a larger image, so that no runner has to decode it.
_LONGEST_RATIO = 200  # Of the sides that Qwen's processor takes.

Spellings = Mapping[int, str]


@dataclass(frozen=True)
class Framing:
    size: tuple[int, int]  # The width and height to scale it to.
    run: int  # The tokens of each tile.
    patches: int  # Of each tile.
    tiles: tuple[int, int] = (0, 0)  # Rows and columns of details, beside the one tile that shows the whole.
    grid: tuple[int, int] | None = None  # Rows and columns of its tokens, if their positions follow them.

    @property
    def runs(self) -> int:
        return 1 + math.prod(self.tiles)

    @property
    def tokens(self) -> int:
        return self.runs * self.run


class Family(ABC):
    """Its constructor raises LookupError, TypeError or ValueError for files that lack what it needs."""

    model_types: ClassVar[tuple[str, ...]]
    modules: ClassVar[frozenset[str]]  # One of these is in the name of each of the tower's tensors.
    resample: Literal["bicubic", "lanczos"] = "bicubic"
    whole = False  # Whether an image's tokens see each other.

    def __init__(self, config: Json, processor: Json) -> None:
        self.config = config
        self.processor = processor  # The image processor's settings.
        self.pad = int(config["image_token_id"])
        self.marks: tuple[int, ...] = (self.pad,)  # The tokens that it writes by their ids.
        self.patch = int(config["vision_config"]["patch_size"])

    @abstractmethod
    def framing(self, width: int, height: int) -> Framing: ...

    @abstractmethod
    def text(self, framing: Framing, spellings: Spellings) -> str:
        """What stands for the image in a prompt, with one `pad` token for each run."""

    def placeholder(self, spellings: Spellings) -> str:
        """What the chat template writes for an image."""
        return spellings[self.pad]


class Qwen(Family):
    """Keeps an image's own size within bounds, with a token for each square of a few patches."""

    model_types = ("qwen3_5", "qwen3_5_moe")
    modules = frozenset({"visual", "vision_tower"})

    def __init__(self, config: Json, processor: Json) -> None:
        super().__init__(config, processor)
        self.marks = config["vision_start_token_id"], self.pad, config["vision_end_token_id"]
        self._merged = int(config["vision_config"]["spatial_merge_size"])
        self._side = self.patch * self._merged
        bounds = processor.get("size") or {}
        self._least = int(processor.get("min_pixels") or bounds["shortest_edge"])
        self._most = min(int(processor.get("max_pixels") or bounds["longest_edge"]), MOST_TOKENS * self._side**2)

    def framing(self, width: int, height: int) -> Framing:
        side = self._side
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > self._most:
            shrink = math.sqrt(width * height / self._most)
            columns, rows = (math.floor(it / shrink / side) for it in (width, height))
        elif columns * rows * side**2 < self._least:
            growth = math.sqrt(self._least / (width * height))
            columns, rows = (math.ceil(it * growth / side) for it in (width, height))
        columns, rows = _within(columns, rows, MOST_TOKENS)
        columns, rows = min(columns, _LONGEST_RATIO * rows), min(rows, _LONGEST_RATIO * columns)
        tokens = columns * rows
        return Framing((columns * side, rows * side), tokens, tokens * self._merged**2, grid=(rows, columns))

    def text(self, framing: Framing, spellings: Spellings) -> str:
        return self.placeholder(spellings)

    def placeholder(self, spellings: Spellings) -> str:
        return "".join(spellings[token] for token in self.marks)


class Gemma(Family):
    """Scales every image, up or down, to about the same number of tokens."""

    model_types = ("gemma4",)
    modules = frozenset({"vision_tower", "embed_vision"})

    def __init__(self, config: Json, processor: Json) -> None:
        super().__init__(config, processor)
        self.whole = config["text_config"].get("use_bidirectional_attention") == "vision"
        self.marks = config["boi_token_id"], self.pad, config["eoi_token_id"]
        self._pooled = int(config["vision_config"].get("pooling_kernel_size", 3))
        self._tokens = int(processor.get("max_soft_tokens", 280))

    def framing(self, width: int, height: int) -> Framing:
        side = self.patch * self._pooled
        growth = math.sqrt(self._tokens * side**2 / (width * height))
        columns, rows = (math.floor(growth * it / side) for it in (width, height))
        columns, rows = _within(columns, rows, self._tokens)
        return Framing((columns * side, rows * side), columns * rows, columns * rows * self._pooled**2)

    def text(self, framing: Framing, spellings: Spellings) -> str:
        return "".join(spellings[token] for token in self.marks)


class Idefics(Family):
    """SmolVLM. It scales every image to one longest side and cuts it into square tiles, then adds the whole as one."""

    model_types = ("idefics3", "smolvlm")
    modules = frozenset({"vision_model", "connector"})
    resample = "lanczos"

    def __init__(self, config: Json, processor: Json) -> None:
        super().__init__(config, processor)
        self._longest = int(processor["size"]["longest_edge"])
        self._tile = int(processor["max_image_size"]["longest_edge"])
        self._patches = (self._tile // self.patch) ** 2
        self._run = self._patches // int(config.get("scale_factor", 2)) ** 2

    def framing(self, width: int, height: int) -> Framing:
        width, height = (max(1, it + it % 2) for it in _with_longest(self._longest, width, height))  # Made even.
        tiled = _with_longest(math.ceil(self._longest / self._tile) * self._tile, width, height)
        columns, rows = (max(1, math.ceil(it / self._tile)) for it in tiled)
        split = self.processor.get("do_image_splitting", True) and rows * columns > 1
        return Framing((width, height), self._run, self._patches, tiles=(rows, columns) if split else (0, 0))

    def text(self, framing: Framing, spellings: Spellings) -> str:
        border, pad = "<fake_token_around_image>", spellings[self.pad]
        rows, columns = (range(1, count + 1) for count in framing.tiles)
        details = "\n".join("".join(f"{border}<row_{row}_col_{at}>{pad}" for at in columns) for row in rows)
        return "\n\n".join(filter(None, [details, f"{border}<global-img>{pad}{border}"]))


FAMILIES: dict[str, type[Family]] = {name: family for family in (Qwen, Gemma, Idefics) for name in family.model_types}


def _within(columns: int, rows: int, most: int) -> tuple[int, int]:
    """A sliver still gets one row or column, and then its length gives way."""
    columns, rows = max(1, columns), max(1, rows)
    return (min(columns, most // rows), rows) if columns > rows else (columns, min(rows, most // columns))


def _with_longest(longest: int, width: int, height: int) -> tuple[int, int]:
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)
