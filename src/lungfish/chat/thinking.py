"""From a request's wishes about thinking to template arguments and a budget."""

from lungfish.chat.style import Style
from lungfish.chat.template import Json
from lungfish.messages.conversation import AssistantTurn, Conversation, ToolTurn
from lungfish.settings import Effort, ThinkingSettings

STANDARD_BUDGETS: dict[Effort, int] = {"low": 1024, "medium": 4096, "high": 8192, "xhigh": 16384}

# Templates drop earlier thoughts, and so change the prefix, unless told otherwise in their own words.
_KEEP_THOUGHTS = {"preserve_thinking": True, "clear_thinking": False, "truncate_history_thinking": False}


def template_arguments(conversation: Conversation, settings: ThinkingSettings, style: Style) -> Json:
    wish = conversation.thinking
    arguments: Json = _KEEP_THOUGHTS | settings.template_arguments
    if wish.budget == 0 or wish.enabled is not None:
        arguments["enable_thinking"] = bool(wish.enabled) and wish.budget != 0
    elif wish.effort or wish.budget:
        arguments.setdefault("enable_thinking", True)
    if wish.effort:
        values = settings.effort_values or ({wish.effort: wish.effort} if settings.effort_variable else style.efforts)
        if wish.effort in values:
            arguments[settings.effort_variable or "reasoning_effort"] = values[wish.effort]
    arguments |= conversation.template_arguments
    if "enable_thinking" in arguments:
        arguments.setdefault("thinking", arguments["enable_thinking"])  # DeepSeek's and Kimi's word for it.
    return arguments


def budget_tokens(conversation: Conversation, settings: ThinkingSettings) -> int | None:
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
