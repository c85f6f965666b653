"""Names everything that cached state depends on, so that another setup is a miss.

The name says what the state is, and not which device or kernels computed it.
"""

import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version

import mlx.core as mx
import xxhash

from lungfish.cache.format import FORMAT_VERSION
from lungfish.engine.state.layout import Layout
from lungfish.messages.shard import Shard
from lungfish.model_files import stamp
from lungfish.settings import ModelSpec

# The first release put one of these compute paths in a setup's name. Those of the second group imply float32.
_FORMER_PATHS = ("cuda", "Metal, pipelined decode", "stock MLX")
_FORMER_FLOAT32_PATHS = (
    "float32, stock MLX",
    *(f"float32, native {build} kernels and OpenBLAS" for build in ("avx512", "avx2", "baseline")),
)


def setup_of(
    model: ModelSpec, layout: Layout, dtype: mx.Dtype, shard: Shard | None = None, on_disk: Sequence[str] = ()
) -> str:
    """`dtype` is that of the activations. If the state has a name in `on_disk`, the first such name stays in use."""
    names = list(_names(model, layout, dtype, shard))
    return next((name for name in on_disk if name in names), names[0])


def _names(model: ModelSpec, layout: Layout, dtype: mx.Dtype, shard: Shard | None) -> Iterator[str]:
    state = {"format": FORMAT_VERSION, "files": model.stamp or stamp(model), "layout": layout.describe()}
    origin = {
        "shard": (shard.rank, shard.ranks) if shard else (0, 1),
        "mlx": version("mlx"),
        "mlx-lm": version("mlx-lm"),
    }

    def name(facts: dict[str, object]) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(state | facts | origin).encode())

    yield name({"dtype": str(dtype), "split": shard and shard.split})
    split = f"; {shard.split} split over {shard.ranks} ranks" if shard else ""
    for path in _FORMER_PATHS + (_FORMER_FLOAT32_PATHS if dtype == mx.float32 else ()):
        yield name({"compute_path": path + split})
