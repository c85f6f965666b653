"""Takes images through a chat template, and gives each its tokens in the prompt.

An image passes the template as a secret stand-in among the text. So it can be in any role's message, and is found again
wherever the template puts it.
"""

import re
import secrets
from array import array
from collections.abc import Mapping
from typing import NamedTuple

from lungfish.chat.encoder import Encoder
from lungfish.chat.template import Template
from lungfish.images.families import Family, Framing
from lungfish.message import Json
from lungfish.messages.job import Image

_SECRET = f"{secrets.randbits(96):029d}"  # Digits pass through every filter of a template unchanged.
_STAND_IN = re.compile(rf"{_SECRET}([0-9a-f]{{32}})")


class ShownImage(NamedTuple):
    framing: Framing
    file: bytes


def stand_in(digest: str) -> str:
    return _SECRET + digest


class ImageEncoder:
    """For one model. Raises KeyError if the tokens that its config names for an image are not control tokens."""

    def __init__(self, family: Family, template: Template, encoder: Encoder) -> None:
        self._family = family
        self._encoder = encoder
        spellings = {token: text for text, token in encoder.control.items()}
        self._spellings = {token: spellings[token] for token in family.marks}
        self._placeholder = family.placeholder(self._spellings)
        # Where the template has written its own placeholder, the image takes that place.
        self._place = re.compile(rf"(?:{re.escape(self._placeholder)}(\s*))?{_STAND_IN.pattern}")
        probe = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Q1"}]}]
        self._takes_parts = self._placeholder in template.try_render(probe, [], {})

    def content(self, text: str) -> str | list[Json]:
        """A user's message for the template. Some space the text around an image otherwise if they are told of it."""
        first, *rest = _STAND_IN.split(text)
        if not (rest and self._takes_parts):
            return text
        parts: list[Json] = [{"type": "text", "text": first}]
        for digest, after in zip(rest[::2], rest[1::2], strict=True):
            parts += [{"type": "image"}, *({"type": "text", "text": it} for it in (stand_in(digest), after))]
        return [part for part in parts if part.get("text") != ""]

    def encode(self, text: str, shown: Mapping[str, ShownImage]) -> "tuple[array[int], tuple[Image, ...]]":
        """From what the template rendered."""
        family, digests = self._family, _STAND_IN.findall(text)
        text = self._place.sub(lambda it: family.text(shown[it[2]].framing, self._spellings) + (it[1] or ""), text)
        brief, taken = self._encoder.encode(text), 0
        tokens, images = array("I"), []
        for digest in digests:
            framing, file = shown[digest]
            runs = []
            for _ in range(framing.runs):
                pad = brief.index(family.pad, taken)
                tokens += brief[taken:pad] + brief[pad : pad + 1] * framing.run
                taken = pad + 1
                runs.append((len(tokens) - framing.run, len(tokens)))
            facts = {"size": framing.size, "patches": framing.patches, "grid": framing.grid, "whole": family.whole}
            images.append(Image(digest=digest, runs=tuple(runs), file=file, **facts))
        return tokens + brief[taken:], tuple(images)
