"""How one copy of a model is split over ranks."""

from typing import Literal

from lungfish.message import Message

Split = Literal["tensor", "pipeline"]
Transport = Literal["ring", "jaccl", "nccl"]  # MLX's back ends for `mx.distributed`.


class Shard(Message):
    group: int  # Names one start of the ranks, which live and die together.
    rank: int
    ranks: int
    split: Split
    transport: Transport
    # What `mx.distributed.init` reads from the environment. A file's variable is set to a path that holds its text.
    variables: dict[str, str] = {}
    files: dict[str, str] = {}


class Workable(Message):
    """The largest share that any rank would hold."""

    split: Split
    ranks: int
    weights: float
    state: float


class Unworkable(Message):
    split: Split
    ranks: int
    reason: str  # A clause, such as "its 9 attention heads do not divide by 2".


Verdict = Workable | Unworkable
