"""What a conversation asks of its reply: how the runner is to constrain it, and how the front is to read it."""

from collections.abc import Iterator
from contextlib import contextmanager

from lungfish.chat import compiler
from lungfish.chat.encoder import Encoder
from lungfish.chat.grammar import Lark, ReplyGrammar, SchemaError, either
from lungfish.chat.probing import ChatFormat
from lungfish.chat.schema import Schema, endless_reference, tidied
from lungfish.message import Json
from lungfish.messages.admission import invalid
from lungfish.messages.constraints import Constraints, ThinkingBudget
from lungfish.messages.conversation import AssistantTurn, Conversation, NamedTool, Tool, ToolTurn
from lungfish.messages.reply_format import ReplyFormat, Signature, Stage
from lungfish.settings import Effort, ThinkingSettings

STANDARD_BUDGETS: dict[Effort, int] = {"low": 1024, "medium": 4096, "high": 8192, "xhigh": 16384}
MOST_CALLS = 8  # Where nothing but calls may be written, a weak model repeats itself until `max_tokens`.


def constrain(
    conversation: Conversation, chat: ChatFormat, stage: Stage, encoder: Encoder, settings: ThinkingSettings
) -> tuple[Constraints, ReplyFormat]:
    _, syntax, style = chat
    tools, forced = _callable_tools(conversation), conversation.forces_call
    structured = conversation.output_schema is not None
    grammar, markers, budget = None, frozenset[str](), None
    if conversation.constrained or (conversation.forbids_calls and not syntax.call_tokens):
        tools = [it.model_copy(update={"parameters": tidied(it.parameters, lenient=not it.strict)}) for it in tools]
        grammar = _grammar(conversation, tools, forced, chat, stage)
        thought = (style.thought.open, style.thought.close) if style.thought else ()
        spelled = "".join([syntax.open, syntax.close, *thought, *syntax.inner_markers, *syntax.frames])
        markers = frozenset(it for it in encoder.control if it in spelled)
    tokens = _budget_tokens(conversation, settings)
    if tokens is not None and style.thought and stage in ("optional", "opened"):
        budget = ThinkingBudget(
            tokens=tokens,
            open=style.thought.open,
            close=style.thought.close,
            opened=stage == "opened",
            closing=tuple(encoder.encode(style.thought.close + style.after_thought)),
            ends_on_newline=style.newline_after_thought,
        )
    return Constraints(grammar=grammar, markers=markers, budget=budget), ReplyFormat(
        syntax=syntax.name(),
        variant=syntax.variant,
        thought=style.thought,
        stage=stage,
        opens_with_thought=stage == "opened" or (stage == "optional" and style.thinks),
        tools={tool.name: Signature(parameters=tool.parameters, enforced=tool.strict or forced) for tool in tools},
        parallel_calls=conversation.parallel_calls,
        constrained=grammar is not None,
        structured=structured,
    )


def constrain_text(output_schema: Json | None) -> Constraints:
    """For a prompt with no template, whose whole reply is the JSON."""
    if (schema := tidied(output_schema, lenient=False)) is None:
        return Constraints()
    return Constraints(grammar=_check_schema("output_schema", "The schema", schema, lenient=False))


def _callable_tools(conversation: Conversation) -> list[Tool]:
    match conversation.tool_choice:
        case "none":
            return []
        case NamedTool(name=name):
            return [tool for tool in conversation.tools if tool.name == name]
    return list(conversation.tools)


def _grammar(conversation: Conversation, tools: list[Tool], forced: bool, chat: ChatFormat, stage: Stage) -> str:
    syntax, schema = chat.syntax, tidied(conversation.output_schema, lenient=False)
    if forced and not tools:
        raise invalid("tool_choice", "It asks for a call, but no such tool is defined. Add the tool to the request.")
    if stage == "answering" and (forced or schema is not None):
        raise invalid("messages", "A reply that must follow a schema cannot go on from an assistant turn. Remove it.")
    # Each alone first, so that an error names its schema.
    for tool in tools:
        if forced or tool.strict:
            _check_schema("tools", f"The schema of the tool {tool.name!r}", tool.parameters, lenient=not tool.strict)
    if schema is not None:
        _check_schema("output_schema", "The schema", schema, lenient=False)

    lark = Lark()
    several = conversation.parallel_calls and not isinstance(conversation.tool_choice, NamedTool)
    with _blaming("tools" if tools else "output_schema", "The schemas together"):
        output = None if forced or schema is None else lark.json(Schema.of(schema))
        calls = [syntax.call_rule(lark, tool, enforced=forced or tool.strict) for tool in tools]
        most = 1 if not several else MOST_CALLS if forced or output else None
        call, most = syntax.section_rule(lark, lark.rule(either(calls)), most) if calls else (None, most)
        reply = ReplyGrammar(lark, chat.style.thought, stage, call, output, forced, most)
        grammar = lark.finish(syntax.reply_rule(reply))
        if conversation.constrained:  # Otherwise no part of it is the client's.
            _compile(grammar)
        return grammar


def _check_schema(field: str, what: str, schema: Json, lenient: bool) -> str:
    """Gives the grammar of that schema alone."""
    with _blaming(field, what):
        lark = Lark()
        _compile(grammar := lark.finish(lark.json(Schema.of(schema), lenient)))
        if reference := endless_reference(Schema.of(schema)):
            raise SchemaError(f"no finite value satisfies the reference {reference[:64]!r}")
        return grammar


def _compile(grammar: str) -> None:
    if fault := compiler.fault(grammar):
        raise SchemaError(fault)


@contextmanager
def _blaming(field: str, what: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise invalid(field, f"{what} cannot be compiled: {error}. Correct it, or leave that part out.") from None


def _budget_tokens(conversation: Conversation, settings: ThinkingSettings) -> int | None:
    wish = conversation.thinking
    if wish.budget is not None or wish.effort is None:
        return wish.budget
    budget = (STANDARD_BUDGETS | settings.budgets).get(wish.effort)
    if budget is not None and _continues_tool_loop(conversation):
        return int(budget * settings.follow_up_share)
    return budget


def _continues_tool_loop(conversation: Conversation) -> bool:
    """Agents add reminders after a result, so any result since the model last spoke counts."""
    for turn in reversed(conversation.turns):
        if isinstance(turn, ToolTurn | AssistantTurn):
            return isinstance(turn, ToolTurn)
    return False
