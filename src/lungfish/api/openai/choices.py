"""Several choices as one answer. Each is written as if it were the only one, and then given its index."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from lungfish.api.errors import ApiError
from lungfish.api.openai.writer import ChoiceWriter, usage_of
from lungfish.front.choices import Choices
from lungfish.message import Json


class ChoicesWriter:
    content_type: ClassVar[str] = ChoiceWriter.content_type
    streams_overflow: ClassVar[bool] = ChoiceWriter.streams_overflow
    last_line: ClassVar[str] = ChoiceWriter.last_line

    def __init__(self, choices: Choices, writers: Sequence[ChoiceWriter]) -> None:
        self.stream = choices
        self._writers = writers
        self._unended = dict(enumerate(writers))
        self._head = {"id": f"{writers[0].id_prefix}-{choices.id}", "created": writers[0].stream.created}

    @property
    def ended(self) -> bool:
        return not self._unended

    def start(self) -> Iterator[Json]:
        for index, writer in enumerate(self._writers):
            yield from self._indexed(index, writer.start())

    def advance(self) -> tuple[list[Json], bool]:
        frames: list[Json] = []
        grew = False
        for index in self.stream.ready():
            writer = self._writers[index]
            own, own_grew = writer.advance()
            frames += self._indexed(index, own)
            grew |= own_grew
            if writer.ended:
                del self._unended[index]
        if self.ended and self._writers[0].sends_usage:
            frames.append(frames[-1] | {"choices": [], "usage": usage_of(self.stream.usage)})
        return frames, grew

    def keep_alive(self, silence: float) -> Iterator[Json]:
        index, writer = next(iter(self._unended.items()))
        return self._indexed(index, writer.keep_alive(silence))

    def encode(self, frames: Iterable[Json]) -> str:
        return self._writers[0].encode(frames)

    def failure(self, error: ApiError) -> Iterator[Json]:
        return self._writers[0].failure(error)

    def whole(self) -> Json:
        answers = [next(self._indexed(index, [writer.whole()])) for index, writer in enumerate(self._writers)]
        return answers[0] | {"choices": [it["choices"][0] for it in answers], "usage": usage_of(self.stream.usage)}

    def _indexed(self, index: int, frames: Iterable[Json]) -> Iterator[Json]:
        """A choice's own chunk of usage has no choices, and so is left out."""
        for frame in frames:
            for choice in frame["choices"]:
                yield frame | self._head | {"choices": [choice | {"index": index}]}
