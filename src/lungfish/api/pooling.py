"""`/v1/embeddings` and `/v1/rerank`: their bodies, and their answers in pieces."""

import struct
from base64 import b64encode
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

import trio
from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from lungfish.api.body import JsonObject, MaxTokens, Name, string_as
from lungfish.api.writer import KEEP_ALIVE, STATUS_PATIENCE, Explain, dumps
from lungfish.front.pooling import Pooled, PoolingRequest
from lungfish.message import Json
from lungfish.messages.texts import Texts

MAX_INPUTS = 2048
_MAX_INSTRUCTION = 8192  # Characters.
_VECTORS_PER_PIECE = 64  # Between two pieces the event loop serves others.


def _few_enough(value: Any) -> Any:
    if isinstance(value, list) and len(value) > MAX_INPUTS:
        raise ValueError(f"has {len(value)} items, and the most is {MAX_INPUTS}. Send them in several requests.")
    return value


def _no_token_ids(value: Any) -> Any:
    """Nothing tells whose tokenizer they are from, and most are from OpenAI's."""
    items = value if isinstance(value, list) else []
    if any(type(item) is int or (isinstance(item, list) and item and type(item[0]) is int) for item in items):
        raise ValueError(
            "holds token ids, which may be of another tokenizer than the model's and would give a wrong vector. "
            "Send text. In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings."
        )
    return value


Inputs = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_few_enough), BeforeValidator(_no_token_ids)]


class PoolingBody(Protocol):
    names: ClassVar[dict[str, str]]

    @classmethod
    def parse(cls, body: Json) -> Self: ...

    def request(self) -> PoolingRequest: ...

    def answer(self, pooled: Pooled) -> Iterator[bytes]: ...


class _Body(JsonObject):
    model: str | None = None
    truncate: bool = False
    prompt_name: Name | None = None


class EmbeddingsBody(_Body):
    names: ClassVar[dict[str, str]] = {"texts": "input"}

    input: Annotated[Inputs, Field(min_length=1), string_as(lambda text: [text])]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: MaxTokens | None = None

    def request(self) -> PoolingRequest:
        texts = Texts(
            texts=tuple(self.input), truncate=self.truncate, prompt_name=self.prompt_name, dimensions=self.dimensions
        )
        return PoolingRequest(self.model, texts)

    def answer(self, pooled: Pooled) -> Iterator[bytes]:
        def item(index: int, vector: bytes) -> dict[str, Any]:
            encoded = b64encode(vector).decode() if self.encoding_format == "base64" else floats(vector)
            return {"object": "embedding", "index": index, "embedding": encoded}

        yield f'{{"object":"list","model":{dumps(pooled.model)},"usage":{dumps(_usage(pooled))},"data":['.encode()
        yield from in_pieces(pooled.results, item)
        yield b"]}"


class _Document(JsonObject):
    text: str


class RerankBody(_Body):
    names: ClassVar[dict[str, str]] = {"texts": "documents", "query": "query"}

    query: str
    documents: Annotated[
        list[Annotated[_Document, string_as(lambda text: {"text": text})]],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_few_enough),
    ]
    top_n: MaxTokens | None = None
    return_documents: bool = False
    instruction: Annotated[str, Field(max_length=_MAX_INSTRUCTION)] | None = None

    def request(self) -> PoolingRequest:
        texts = Texts(
            texts=tuple(document.text for document in self.documents),
            query=self.query,
            truncate=self.truncate,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
        )
        return PoolingRequest(self.model, texts)

    def answer(self, pooled: Pooled) -> Iterator[bytes]:
        scores = floats(b"".join(pooled.results))
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self.documents[index].text}} if self.return_documents else {})
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]
        ]
        yield to_json({"id": pooled.id, "model": pooled.model, "results": results, "usage": _usage(pooled)})


async def pooled_answer(
    body: PoolingBody, pool: Callable[[], Awaitable[Pooled]], nursery: trio.Nursery, explain: Explain
) -> AsyncGenerator[bytes]:
    """The answer's JSON; if that takes very long, with spaces before it to keep the connection alive."""
    outcome: list[Pooled | Exception] = []
    done = trio.Event()

    async def work() -> None:
        try:
            outcome.append(await pool())
        except Exception as error:
            outcome.append(error)
        done.set()

    async def ended(within: float) -> bool:
        with trio.move_on_after(within):
            await done.wait()
        return done.is_set()

    async def pieces() -> AsyncGenerator[bytes]:
        while not await ended(KEEP_ALIVE):
            yield b" "
        if isinstance(outcome[0], Exception):
            # The status has been sent. Only breaking the connection can still tell the client that it failed.
            raise explain(outcome[0])
        for piece in body.answer(outcome[0]):
            yield piece
            await trio.lowlevel.checkpoint()

    nursery.start_soon(work)
    if await ended(STATUS_PATIENCE) and isinstance(outcome[0], Exception):
        raise outcome[0]
    return pieces()


def in_pieces(results: Sequence[bytes], item: Callable[[int, bytes], object]) -> Iterator[bytes]:
    """The items of a JSON array, without its brackets. `item` takes a vector's index and its bytes."""
    for start in range(0, len(results), _VECTORS_PER_PIECE):
        vectors = enumerate(results[start : start + _VECTORS_PER_PIECE], start)
        # It writes floats many times faster than the standard library.
        yield b"," * bool(start) + to_json([item(index, vector) for index, vector in vectors])[1:-1]


def floats(packed: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(packed) // 4}f", packed)


def _usage(pooled: Pooled) -> dict[str, int]:
    return {"prompt_tokens": pooled.tokens, "total_tokens": pooled.tokens}
