"""The ranks that a model is split over, and the collectives by which they agree."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import mlx.core as mx

from lungfish.errors import StartupError
from lungfish.messages.shard import Shard, Transport

_REMEDIES: dict[Transport, str] = {
    "jaccl": "It needs macOS 26.2 or later, with RDMA enabled. Leave --rdma out to use the ring.",
    "nccl": "Install MLX's CUDA build again, or use --replicas.",
    "ring": "Install MLX again, or use --replicas.",
}


class RankGroup:
    """Every rank must make the same calls in the same order. A model that is not split has no `group`."""

    def __init__(self, shard: Shard | None = None) -> None:
        """Waits until all have connected."""
        self.group = _connect(shard) if shard else None

    @property
    def alone(self) -> bool:
        return self.group is None

    def all_min(self, value: int) -> int:
        return value if self.alone else int(mx.distributed.all_min(mx.array([value], mx.int32), group=self.group))

    def all_equal(self, value: int) -> bool:
        return self.all_min(value) == -self.all_min(-value)

    def broadcast(self, tokens: mx.array) -> mx.array:
        """The first rank's tokens, since unlike devices round differently."""
        if self.group is None:
            return tokens
        return mx.distributed.all_sum(tokens if self.group.rank() == 0 else tokens * 0, group=self.group)


def _connect(shard: Shard) -> mx.distributed.Group:
    if not mx.distributed.is_available(shard.transport):
        raise StartupError(f"MLX has no {shard.transport} back end here. {_REMEDIES[shard.transport]}")
    os.environ.update(shard.variables)
    with TemporaryDirectory() as folder:
        for variable, text in shard.files.items():
            file = Path(folder, variable)
            file.write_text(text)
            os.environ[variable] = str(file)
        return mx.distributed.init(strict=True, backend=shard.transport)
