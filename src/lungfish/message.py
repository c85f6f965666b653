"""The base of every value that crosses a link."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

Json = dict[str, Any]  # A JSON object.


class Message(BaseModel):
    """A frozen value. On a link, its class name is its tag."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        # An error may be logged, and its input may be a prompt.
        hide_input_in_errors=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        ser_json_inf_nan="constants",
        # A process pays only for the messages that it uses.
        defer_build=True,
    )


class Bulk(Message):
    """A message followed by raw bytes, which skip JSON."""

    payload: bytes = Field(default=b"", exclude=True, repr=False)
