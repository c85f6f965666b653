"""One model's way with images at admission: whether it sees them, and if not, telling the operator why."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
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

_NO_TOWER = Blind("its vision tower could not be loaded", "The server's log has the cause.")
_NO_TOKENS = Blind("this model's tokenizer has no tokens for images", "Download the model again.")


@dataclass(frozen=True)
class View:
    """A conversation as text alone, with a stand-in for each image that is `shown`."""

    conversation: Conversation
    shown: Mapping[str, ShownImage] = field(default_factory=dict)
    encoder: ImageEncoder | None = None  # If any is.


class Viewer:
    """It reads and imports nothing until the first attachment."""

    def __init__(self, spec: ModelSpec, template: Template, encoder: Encoder) -> None:
        self._spec, self._template, self._encoder = spec, template, encoder
        self._logged: set[Blind] = set()

    def view(self, conversation: Conversation, context: int, tower: bool, too_costly: Collection[str]) -> View:
        """`tower` tells whether the runners have one. The images with the digests `too_costly` do not fit in memory."""
        if not conversation.has_attachments:
            return View(conversation)
        if isinstance(tools := self._tools, Blind) or not tower:
            self._log_once(blind := tools if isinstance(tools, Blind) else _NO_TOWER)
            return View(attachments.unseen(conversation, blind))
        if too_costly:
            self._log_once(attachments.NO_MEMORY)
        inspector, encoder = tools
        conversation, shown = attachments.seen(conversation, inspector, context, too_costly)
        return View(conversation, shown, encoder if shown else None)

    def _log_once(self, blind: Blind) -> None:
        if blind not in self._logged:
            self._logged.add(blind)
            log.warning("attachments are left out", model=self._spec.name, cause=blind.cause, advice=blind.advice)

    @cached_property
    def _tools(self) -> tuple[Inspector, ImageEncoder] | Blind:
        if isinstance(sight := sight_of(self._spec.path), Blind):
            return sight
        from lungfish.images.inspector import Inspector

        try:
            return Inspector(sight.family), ImageEncoder(sight.family, self._template, self._encoder)
        except KeyError:
            return _NO_TOKENS
