"""The link between a runner and persistence. It carries state and nothing else, so it never delays a token."""

from pydantic import JsonValue

from lungfish.message import Bulk, Message
from lungfish.messages.ends import End
from lungfish.messages.entry import Entry


class Tensor(Message):
    name: str
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    size: int  # In bytes.


class Packed(Bulk):
    """An entry's state. The payload is the bytes of `tensors`, in their order."""

    setup: str
    entry: Entry
    tensors: tuple[Tensor, ...]
    outline: JsonValue = None  # Where a checkpoint's tensors belong in its layers. Only a runner reads it.


TO_PERSISTENCE = End[Packed, Packed](peer="persistence", receives=Packed)
TO_RUNNER = End[Packed, Packed](peer="runner", receives=Packed)
