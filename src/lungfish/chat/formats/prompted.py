"""For a template with no syntax that can be read: the system prompt asks for one, and tools go into plain turns."""

from typing import Self

from lungfish.chat.formats.hermes import Hermes
from lungfish.chat.schema import to_json
from lungfish.chat.style import ChatMessage, with_note
from lungfish.chat.syntax import Sample
from lungfish.message import Json

_NOTE = (
    "You can call the tools listed below. To call one, write\n"
    '<tool_call>\n{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}\n</tool_call>\n'
    "and end your turn. Its result comes back between <tool_response> tags. The tools:"
)


class Prompted(Hermes):
    pattern = ""
    reserved = ("<tool_response>", "</tool_response>")
    native = trained = False
    rank = 100

    @classmethod
    def recognise(cls, sample: Sample) -> Self:
        return cls()

    def rewrite(self, messages: list[ChatMessage], tools: list[Json]) -> list[ChatMessage]:
        plain = []
        for message in messages:
            calls = [f"{self.open}\n{to_json(call['function'])}\n{self.close}" for call in message.calls]
            plain.append(ChatMessage(message.role, ["\n".join(filter(None, [message.text, *calls]))], message.thinking))
            if results := [f"<tool_response>\n{text}\n</tool_response>" for _, text in sorted(message.results.items())]:
                plain.append(ChatMessage("user", ["\n".join(results)]))
        return with_note(plain, _NOTE, tools)
