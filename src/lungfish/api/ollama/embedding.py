"""`/api/embed`, and the older `/api/embeddings`: their bodies, and their answers in pieces."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic_core import to_json

from lungfish.api.body import string_as
from lungfish.api.ollama.request import Limit, ModelBody
from lungfish.api.ollama.values import answering_name, nanoseconds
from lungfish.api.pooling import Inputs, floats, in_pieces
from lungfish.front.pooling import Pooled, PoolingRequest
from lungfish.messages.texts import Texts

_ONLY_TO_LOAD = "load"  # Embedded and dropped, for a request that has no text.


class EmbedBody(ModelBody):
    names: ClassVar[dict[str, str]] = {"texts": "input"}

    input: Annotated[Inputs, string_as(lambda text: [text] if text else [])] = []
    truncate: bool = True
    dimensions: Limit = 0

    def request(self) -> PoolingRequest:
        inputs = tuple(self.input or [_ONLY_TO_LOAD])
        texts = Texts(texts=inputs, truncate=self.truncate, dimensions=self.dimensions or None)
        return PoolingRequest(self.model, texts, self.keep_alive)

    def answer(self, pooled: Pooled) -> Iterator[bytes]:
        head = {
            "model": answering_name(self.model, pooled.model),
            "total_duration": nanoseconds(pooled.seconds),
            "prompt_eval_count": pooled.tokens if self.input else 0,
        }
        yield to_json(head)[:-1] + b',"embeddings":['
        yield from in_pieces(pooled.results if self.input else [], lambda _, vector: _unit(floats(vector)))
        yield b"]}"


def _unit(vector: tuple[float, ...]) -> list[float]:
    """Ollama's vectors have a length of 1, whatever the model's have."""
    length = math.hypot(*vector) or 1
    return [number / length for number in vector]


class OldEmbedBody(ModelBody):
    names: ClassVar[dict[str, str]] = {"texts": "prompt"}

    prompt: str = ""

    def request(self) -> PoolingRequest:
        return PoolingRequest(self.model, Texts(texts=(self.prompt or _ONLY_TO_LOAD,), truncate=True), self.keep_alive)

    def answer(self, pooled: Pooled) -> Iterator[bytes]:
        yield to_json({"embedding": floats(pooled.results[0]) if self.prompt else []})
