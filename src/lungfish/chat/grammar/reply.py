"""A whole reply: perhaps a thought, then an answer, calls, or both."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lungfish.chat.errors import invalid
from lungfish.chat.grammar.calls import CallGrammar
from lungfish.chat.grammar.lark import ANY, GAP, Lark, SchemaError, either, literal
from lungfish.chat.grammar.recursion import endless_reference
from lungfish.chat.rendering import Stage
from lungfish.chat.schema import Schema
from lungfish.messages.conversation import Conversation, NamedTool, Tool
from lungfish.messages.reply_format import CallMarkers, ThoughtMarkers

MOST_CALLS = 8  # Where nothing but calls may be written, a weak model repeats itself until `max_tokens`.


def callable_tools(conversation: Conversation) -> list[Tool]:
    match conversation.tool_choice:
        case "none":
            return []
        case NamedTool(name=name):
            return [tool for tool in conversation.tools if tool.name == name]
    return list(conversation.tools)


def forces_call(conversation: Conversation) -> bool:
    return conversation.tool_choice not in ("auto", "none")


def needs_grammar(conversation: Conversation, calls: CallMarkers) -> bool:
    # gpt-oss has no token that opens a call, which could simply be barred.
    barred = calls.syntax == "harmony" and conversation.tool_choice == "none" and bool(conversation.tools)
    strict = any(tool.strict for tool in callable_tools(conversation))
    return conversation.output_schema is not None or forces_call(conversation) or strict or barred


def reply_grammar(conversation: Conversation, calls: CallMarkers, thought: ThoughtMarkers | None, stage: Stage) -> str:
    tools, forced = callable_tools(conversation), forces_call(conversation)
    if forced and not tools:
        raise invalid("tool_choice", "It asks for a call, but no such tool is defined. Add the tool to the request.")
    if stage == "answering" and (forced or conversation.output_schema is not None):
        raise invalid("messages", "A reply that must follow a schema cannot go on from an assistant turn. Remove it.")
    _check_schemas(conversation, [tool for tool in tools if forced or tool.strict])

    lark = Lark()
    schema = None if forced else conversation.output_schema
    with _blaming("tools" if tools else "output_schema", "The schemas together"):
        output = None if schema is None else lark.json(Schema(schema, schema))
        grammars = [(CallGrammar(lark, calls, tool), forced or tool.strict) for tool in tools]
        call = lark.rule(either(it.enforced() if held else it.free() for it, held in grammars)) if tools else None
        if calls.syntax == "harmony":
            return lark.finish(_channels(lark, call, output, forced, stage))
        if call and not forced and not output:
            answer = _prose_and_calls(lark, call, calls, thought)
        else:
            several = conversation.parallel_calls and calls.close and conversation.tool_choice in ("auto", "required")
            one = lark.terminal(f"{GAP} {literal(calls.open)}") + f" {call}"
            most = MOST_CALLS if several else 1
            answer = either([f"({one}){{1,{most}}}"] * bool(call) + [f"{GAP} {output}"] * bool(output))
        return lark.finish(f"{_thought(lark, thought, stage)} {answer}")


def _check_schemas(conversation: Conversation, tools: Sequence[Tool]) -> None:
    """Each alone, so that an error names its schema."""
    schemas = [("tools", f"The schema of the tool {tool.name!r}", tool.parameters, not tool.strict) for tool in tools]
    if conversation.output_schema is not None:
        schemas.append(("output_schema", "The schema", conversation.output_schema, False))
    for field, what, schema, lenient in schemas:
        with _blaming(field, what):
            lark = Lark()
            lark.finish(lark.json(Schema(schema, schema), lenient))
            if reference := endless_reference(Schema(schema, schema)):
                raise SchemaError(f"no finite value satisfies the reference {reference[:64]!r}")


@contextmanager
def _blaming(field: str, what: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise invalid(field, f"{what} cannot be compiled: {error}. Correct it, or leave that part out.") from None


def _thought(lark: Lark, markers: ThoughtMarkers | None, stage: Stage) -> str:
    if markers and stage == "opened":
        return lark.shortest(f"{ANY} {literal(markers.close)}")
    if markers and stage == "optional":
        return lark.shortest(f"{literal(markers.open)} {ANY} {literal(markers.close)}") + "?"
    return ""


def _prose_and_calls(lark: Lark, call: str, markers: CallMarkers, thought: ThoughtMarkers | None) -> str:
    no_thought = rf" & ~(/\s*/ {literal(thought.open)} {ANY})" if thought else ""
    if markers.syntax == "bare_json":
        opening = rf"/\s*/ {literal(markers.open)}"
        return f"({lark.terminal(opening)} {call} | {lark.terminal(f'{ANY} & ~({opening} {ANY}){no_thought}')})"
    lead = lark.shortest(f"({ANY} {literal(markers.open)}){no_thought}")
    return f"({lead} {call})* {lark.terminal(ANY + no_thought)}"


def _channels(lark: Lark, call: str | None, output: str | None, forced: bool, stage: Stage) -> str:
    if stage == "answering":
        return ANY
    thought = lark.shortest(f'"<|channel|>analysis<|message|>" {ANY} "<|end|>"') + ' "<|start|>assistant"'
    final = lark.terminal('"<|channel|>final" " <|constrain|>json"? "<|message|>"')
    prose = lark.terminal(f'{ANY} & ~({ANY} "<|end|>" {ANY})')
    endings = [call] if call else []
    if not forced:
        endings.append(f"{final} {output or prose}")
    if call and not forced and not output:
        remark = lark.shortest(f'"<|channel|>commentary<|message|>" {ANY} "<|end|>"')
        endings.append(f'{remark} "<|start|>assistant" {call}')
    return (f"({thought})? " if stage == "optional" else "") + either(endings)
