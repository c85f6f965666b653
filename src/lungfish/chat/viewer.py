"""One model's way with images at admission: whether it sees them, and if not, telling the operator why."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import structlog

from lungfish.chat import attachments
from lungfish.chat.encoder import Encoder
from lungfish.chat.image_tokens import ImageEncoder, ShownImage
from lungfish.chat.template import Template
from lungfish.images.sight import Blind, sight_of
from lungfish.messages.conversation import Conversation
from lungfish.settings import ModelSpec

if TYPE_CHECKING:
    from lungfish.images.inspector import Inspector

log = structlog.get_logger()

NO_TOWER = Blind("its vision tower could not be loaded", "The server's log has the cause.")
NO_MEMORY = Blind(
    "the memory budget has no room for the images",
    "Send smaller ones, or restart the server with a larger --memory-budget or a smaller --model.",
)
_NO_TOKENS = Blind("this model's tokenizer has no tokens for images", "Download the model again.")


class Viewer:
    def __init__(self, spec: ModelSpec, template: Template, encoder: Encoder) -> None:
        self._name = spec.name
        self._logged: set[Blind] = set()
        self._sight = sight_of(spec.path)
        self.encoder: ImageEncoder | None = None
        if not isinstance(self._sight, Blind):
            try:
                self.encoder = ImageEncoder(self._sight.family, template, encoder)
            except KeyError:
                self._sight = _NO_TOKENS

    def view(
        self, conversation: Conversation, context: int, blind: Blind | None = None
    ) -> tuple[Conversation, dict[str, ShownImage]]:
        """The conversation as text alone, and the images that it has stand-ins for. It may be `blind` for a time."""
        if not conversation.has_attachments:
            return conversation, {}
        if not (blind := self._sight if isinstance(self._sight, Blind) else blind):
            return attachments.seen(conversation, self._inspector, context)
        if blind not in self._logged and any(
            it.kind == "image" for turn in conversation.turns for it in turn.attachments
        ):
            self._logged.add(blind)
            log.warning("images are left out", model=self._name, cause=blind.cause, advice=blind.advice)
        return attachments.unseen(conversation, blind), {}

    @cached_property
    def _inspector(self) -> Inspector:
        from lungfish.images.inspector import Inspector  # With Pillow, which text alone does not pay for.

        assert not isinstance(self._sight, Blind)
        return Inspector(self._sight.family)
