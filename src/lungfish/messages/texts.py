"""What a client asks of a pooling model, on either route."""

from lungfish.message import Message
from lungfish.settings import Task


class Texts(Message):
    texts: tuple[str, ...]
    query: str | None = None  # With one, each text is a document to score against it.
    truncate: bool = False
    prompt_name: str | None = None  # One of the model's own prompts, to go before each text or the query.
    instruction: str | None = None  # The client's, in its place.
    dimensions: int | None = None

    @property
    def task(self) -> Task:
        return "embedding" if self.query is None else "reranking"
