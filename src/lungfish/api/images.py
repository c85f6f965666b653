"""Images as each dialect sends them. They are read leniently, since a bad one in the history must not be refused."""

import re
from typing import Annotated, Literal

from lungfish.api.body import MAX_BYTES, Echoed, JsonObject, string_as
from lungfish.messages.conversation import Attachment
from lungfish.sizes import format_size

DROPPED_URL = "dropped:"  # Takes the place of an image that made its body too long.

_DROPPED = f"with it the request is larger than {format_size(MAX_BYTES)}"
_ELSEWHERE = "it is a URL or a file's id, and this server fetches nothing"
_DATA_URL = re.compile(r"\s*data:[^,]{0,256},", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,32}:", re.IGNORECASE)


class _Source(JsonObject):
    type: str = "base64"
    data: str = ""


class ImageBlock(JsonObject):
    """Anthropic's."""

    type: Literal["image"]
    source: Echoed[_Source] = None

    def attachment(self, field: str) -> Attachment:
        source = self.source or _Source()
        if source.type != "base64":
            return Attachment(field=field, fault=_ELSEWHERE)
        return encoded_image(field, source.data)


class _Url(JsonObject):
    url: str = ""


class ImagePart(JsonObject):
    """Of Chat Completions, and of Responses. Clients mix the two up."""

    type: Literal["image_url", "input_image"]
    image_url: Echoed[Annotated[_Url, string_as(lambda url: {"url": url})]] = None
    file_id: object = None

    def attachment(self, field: str) -> Attachment:
        url = (self.image_url or _Url()).url
        return Attachment(field=field, fault=_ELSEWHERE) if self.file_id and not url else encoded_image(field, url)


def encoded_image(field: str, text: str) -> Attachment:
    """From base64, with or without the header of a data URL."""
    if header := _DATA_URL.match(text):
        return Attachment(field=field, data=text[header.end() :])
    if _OTHER_URL.match(text):
        return Attachment(field=field, fault=_DROPPED if text == DROPPED_URL else _ELSEWHERE)
    return Attachment(field=field, data=text)
