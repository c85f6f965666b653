"""What a tower will need, from its files alone: measuring would cost every start what only some requests need."""

from lungfish.images.families import LARGEST_PASSED_ON
from lungfish.images.sight import Sight
from lungfish.messages.footprint import TowerFootprint
from lungfish.model_files import text_config

_FLOAT32 = 4
_NARROW = {"BF16": 2, "F16": 2, "U8": 1}
_SCORES = 64 * 2**20
_LIBRARIES = 96 * 2**20  # mlx-vlm, Pillow and transformers.
_DECODED_PIXEL = 12
_PROCESSED_PIXEL = 24 * _FLOAT32  # Three channels, twice for Qwen's two frames, and the processor's copies.
_HELD_PIXEL = 8 * _FLOAT32
# The arrays of one block that MLX may hold at once, as multiples of its width and of its MLP's.
_WIDTHS, _INNER_WIDTHS = 20, 3


def tower_footprint(sight: Sight, device: str) -> TowerFootprint:
    """A CPU may widen the weights, and the memory that it plans is the whole process's."""
    config, cpu = sight.family.config, device == "cpu"
    width = config["vision_config"].get("hidden_size", 1152)
    inner = config["vision_config"].get("intermediate_size", 4 * width)
    sizes = {} if cpu else _NARROW
    return TowerFootprint(
        weights=sum(count * sizes.get(kind, _FLOAT32) for kind, count in sight.numbers.items()),
        scratch=_SCORES + (_LIBRARIES + LARGEST_PASSED_ON * _DECODED_PIXEL) * cpu,
        per_pixel=_PROCESSED_PIXEL,
        per_patch=(_WIDTHS * width + _INNER_WIDTHS * inner) * _FLOAT32 + _HELD_PIXEL * sight.family.patch**2,
        per_token=3 * text_config(config)["hidden_size"] * _FLOAT32,
    )
