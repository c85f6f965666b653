"""Images as each dialect sends them. They are read leniently, since a bad one in the history must not be refused."""

import re
from typing import Annotated, Literal

from lungfish.api.body import Echoed, JsonObject, string_as
from lungfish.messages.conversation import Attachment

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
        return Attachment(field=field, data=_base64(source.data) if source.type == "base64" else None)


class _Url(JsonObject):
    url: str = ""


class ImagePart(JsonObject):
    """Of Chat Completions, and of Responses. Clients mix the two up."""

    type: Literal["image_url", "input_image"]
    image_url: Echoed[Annotated[_Url, string_as(lambda url: {"url": url})]] = None
    file_id: object = None

    def attachment(self, field: str) -> Attachment:
        url = (self.image_url or _Url()).url
        return Attachment(field=field, data=None if self.file_id and not url else _base64(url))


def _base64(text: str) -> str | None:
    if header := _DATA_URL.match(text):
        return text[header.end() :]
    return None if _OTHER_URL.match(text) else text
