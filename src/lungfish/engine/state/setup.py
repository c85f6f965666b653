"""Names everything that cached state depends on, so that another setup is a miss."""

import json
from importlib.metadata import version

import mlx.core as mx
import xxhash

from lungfish.cache.format import FORMAT_VERSION
from lungfish.engine.state.layout import Layout
from lungfish.fingerprints import stamp
from lungfish.settings import ModelSpec


def setup_of(model: ModelSpec, layout: Layout, compute_path: str, shard: tuple[int, int] = (0, 1)) -> str:
    """`compute_path` names the back end and its dtype. `shard` is a rank and the number of ranks."""
    facts = {
        "format": FORMAT_VERSION,
        "files": model.stamp or stamp(model),
        "layout": layout.describe(),
        "compute_path": compute_path,
        "shard": shard,
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "mlx-lm": version("mlx-lm"),
    }
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())
