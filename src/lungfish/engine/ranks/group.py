"""Joining the other ranks."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import mlx.core as mx

from lungfish.engine.peers import Peers
from lungfish.errors import StartupError
from lungfish.messages.shard import Shard, Transport

_REMEDIES: dict[Transport, str] = {
    "jaccl": "It needs macOS 26.2 or later, with RDMA enabled. Leave --rdma out to use the ring.",
    "nccl": "Install MLX's CUDA build again, or use --replicas.",
    "ring": "Install MLX again, or use --replicas.",
}


class Ranks(Peers):
    alone = False

    def __init__(self, shard: Shard) -> None:
        """Waits until all have connected."""
        if not mx.distributed.is_available(shard.transport):
            raise StartupError(f"MLX has no {shard.transport} back end here. {_REMEDIES[shard.transport]}")
        os.environ.update(shard.variables)
        with TemporaryDirectory() as folder:
            for variable, text in shard.files.items():
                file = Path(folder, variable)
                file.write_text(text)
                os.environ[variable] = str(file)
            self.group = mx.distributed.init(strict=True, backend=shard.transport)

    def least(self, value: int) -> int:
        return int(mx.distributed.all_min(mx.array([value], mx.int32), group=self.group))

    def leaders(self, tokens: mx.array) -> mx.array:
        return mx.distributed.all_sum(tokens if self.group.rank() == 0 else tokens * 0, group=self.group)
