"""A grammar in the making, in llguidance's Lark syntax."""

import json
from collections.abc import Iterable

from lungfish.chat.grammar import compiler
from lungfish.chat.schema import Schema

ANY = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"
MAX_SIZE = 1 << 22  # Characters. References can make a grammar far larger than its schemas.

# Space is bounded, or a weak model would write it for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# For those of llguidance's errors that speak of its own workings.
_MEANINGS = {
    "NoExtension": "no value satisfies it, as when a reference leads only back to itself",
    "Current row has": "it has too many optional properties or alternatives in one place",
    "coerce_one_of": "a value might match several alternatives of a oneOf, so use anyOf",
}


class SchemaError(Exception):
    """A schema that cannot be enforced."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0

    def rule(self, body: str) -> str:
        return self._add("r", f": {body}")

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer never backs up, so text that only its end tells from other text has to be one."""
        return self._add("T", f": {body}")

    def shortest(self, body: str) -> str:
        """A lexeme that ends as soon as it can."""
        return self._add("r", f"[lazy]: {self.terminal(body)}")

    def _add(self, prefix: str, definition: str) -> str:
        self._size += len(definition)
        if self._size > MAX_SIZE:
            raise SchemaError(f"the grammar would be longer than {MAX_SIZE:,} characters")
        name = f"{prefix}{len(self._lines)}"
        self._lines.append(name + definition)
        return name

    def json(self, schema: Schema, lenient: bool = False) -> str:
        """`lenient` passes over the keywords that llguidance lacks."""
        node = schema.node if isinstance(schema.node, dict) else {"allOf": [schema.node]}
        if node is not schema.root and '"$ref": "#' in json.dumps(node):
            root = {key: value for key, value in schema.root.items() if key != "$id"}
            text = json.dumps({"allOf": [node], "$defs": {"root": root}})
            node = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self.rule("%json " + json.dumps(node | {"x-guidance": _JSON_LAYOUT | {"lenient": lenient}}))

    def finish(self, start: str) -> str:
        # Forcing would allow only the tokenizer's own cut of a fixed text, and the model may prefer another.
        grammar = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])
        if fault := compiler.fault(grammar):
            raise SchemaError(_cause(fault))
        return grammar


def _cause(message: str) -> str:
    """The first line, less its place in the grammar. What is wrong with a pattern stands in a later one."""
    first, *rest = message.splitlines()
    if known := next((meaning for words, meaning in _MEANINGS.items() if words in first), None):
        return known
    details = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return " ".join([first.rpartition("): ")[2], *details])[:300]
