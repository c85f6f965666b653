"""Decides what becomes of each part of a conversation that is not text: an image, a note, or a refusal.

Agents send their whole history with every turn, so a refusal of anything in it would end the conversation for good.
Only what its sender can still take back is refused.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING

from lungfish.chat.cancellation import check_cancelled
from lungfish.chat.image_tokens import ShownImage, stand_in
from lungfish.images.errors import BadImageError
from lungfish.images.notes import left_out
from lungfish.images.sight import Blind
from lungfish.messages.admission import invalid
from lungfish.messages.conversation import Attachment, Conversation, Turn

if TYPE_CHECKING:
    from lungfish.images.inspector import Inspector, Picture

MAX_IMAGES = 1000
_TOO_MANY = f"only the last {MAX_IMAGES} images of a request are read"
_RESEND = "Remove it, or send a whole PNG, JPEG, WebP or GIF file within the limits, as base64."

NO_MEMORY = Blind(
    "the server's memory has no room for it",
    "Send a smaller one, close other programs, or restart with a larger --memory-budget or a smaller --model.",
)
_NO_CONTEXT = Blind(
    "it alone would fill the model's context", "Send a smaller one, or restart with a larger --context."
)
_OTHER_KIND = Blind("this model reads only text and images", advice="")


def unseen(conversation: Conversation, blind: Blind) -> Conversation:
    """With a note for each attachment."""
    lone = _is_one_question(conversation)
    return _rewritten(conversation, {it.field: _unseen(it, blind, lone) for it in _attachments(conversation)}, {})


def seen(
    conversation: Conversation, inspector: Inspector, context: int, too_costly: Container[str]
) -> tuple[Conversation, dict[str, ShownImage]]:
    """With a stand-in for each image that can be shown, and those images. Both they and the `too_costly` go by digest.

    None is decoded if together they take more than the `context`, since the prompt will be refused.
    """
    notes: dict[str, str] = {}
    pictures: dict[str, tuple[Attachment, Picture]] = {}
    newest = {it.field for it in _newest(conversation)}

    def leave_out(attachment: Attachment, cause: str) -> None:
        if attachment.field in newest:
            # Claude Code tells an image's fault by these words.
            raise invalid(attachment.field, f"Could not process image: {cause}. {_RESEND}")
        notes[attachment.field] = left_out(attachment.kind, cause)

    attachments, lone = _attachments(conversation), _is_one_question(conversation)
    images = [it for it in attachments if it.kind == "image"]
    notes |= {it.field: _unseen(it, _OTHER_KIND, lone) for it in attachments if it.kind != "image"}
    for place, image in enumerate(images):
        check_cancelled()
        try:
            if image.fault or place < len(images) - MAX_IMAGES:
                raise BadImageError(image.fault or _TOO_MANY)
            picture = inspector.open(image.data)
        except BadImageError as error:
            leave_out(image, str(error))
            continue
        if picture.framing.tokens >= context or picture.digest in too_costly:
            notes[image.field] = _unseen(image, NO_MEMORY if picture.digest in too_costly else _NO_CONTEXT, lone)
        else:
            pictures[image.field] = image, picture

    fits = sum(picture.framing.tokens for _, picture in pictures.values()) < context
    shown, stand_ins = {}, {}
    for image, picture in pictures.values():
        check_cancelled()
        try:
            shown[picture.digest] = ShownImage(picture.framing, inspector.file_for_runner(picture) if fits else b"")
            stand_ins[image.field] = stand_in(picture.digest)
        except BadImageError as error:
            leave_out(image, str(error))
    return _rewritten(conversation, notes, stand_ins), shown


def _unseen(attachment: Attachment, blind: Blind, lone: bool) -> str:
    """The note for what is sound, but is not for this model. A `lone` question has no conversation to save."""
    if not lone:
        return left_out(attachment.kind, blind.cause)
    if attachment.kind == "image":
        raise invalid(attachment.field, f"this image cannot be shown: {blind.cause}. {blind.advice}")
    raise invalid(
        attachment.field, f"content of type {attachment.kind!r} cannot be shown: {blind.cause}. Send its text."
    )


def _attachments(conversation: Conversation) -> list[Attachment]:
    return [it for turn in conversation.turns for it in turn.attachments]


def _is_one_question(conversation: Conversation) -> bool:
    asked = [turn.role for turn in conversation.turns if turn.role in ("user", "tool")]
    return asked == ["user"] and not conversation.tools


def _newest(conversation: Conversation) -> tuple[Attachment, ...]:
    """Those of the user's last message, unless the model has answered it."""
    turns = conversation.turns[:-1] if conversation.continue_last_turn else conversation.turns
    last = next((turn for turn in reversed(turns) if turn.role != "system"), None)
    return last.attachments if last and last.role == "user" else ()


def _rewritten(conversation: Conversation, notes: Mapping[str, str], stand_ins: Mapping[str, str]) -> Conversation:
    """A note is a paragraph of its own. An image touches the text around it, as templates write one."""

    def rewrite(turn: Turn) -> Turn:
        paragraphs: list[list[str]] = [[]]
        start = 0
        for attachment in turn.attachments:
            paragraphs[-1].append(turn.text[start : attachment.at])
            start = attachment.at
            if attachment.field in notes:
                paragraphs += [[notes[attachment.field]], []]
            else:
                paragraphs[-1].append(stand_ins[attachment.field])
        paragraphs[-1].append(turn.text[start:])
        text = "\n\n".join(filter(None, map("".join, paragraphs)))
        return turn.model_copy(update={"text": text, "attachments": ()})

    turns = tuple(rewrite(turn) if turn.attachments else turn for turn in conversation.turns)
    return conversation.model_copy(update={"turns": turns})
