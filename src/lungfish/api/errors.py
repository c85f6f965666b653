"""Every error that a client can be given, and its shape in each dialect."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lungfish.front.stream import Stopping
from lungfish.message import Json
from lungfish.messages.refusal import (
    Broken,
    InputTooLong,
    Invalid,
    OverBudget,
    QueueFull,
    Refusal,
    TooLong,
    WeightsChanged,
)
from lungfish.sizes import format_size

# Short, since Claude Code gives up on a long one.
_RETRY_SOON = {"retry-after": "2", "x-should-retry": "true"}
_NO_RETRY = {"x-should-retry": "false"}
TOO_LONG = "context_length_exceeded"
_OVER_BUDGET = "request_memory_budget_exceeded"

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    code: str
    message: str
    param: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, int] = field(default_factory=dict)

    def anthropic(self) -> Json:
        return {"type": "error", "error": self._error(_ANTHROPIC_TYPES.get(self.status, "invalid_request_error"))}

    def openai(self) -> Json:
        return {"error": self._error("server_error" if self.status >= 500 else "invalid_request_error")}

    def ollama(self) -> Json:
        return {"error": self.message}

    def _error(self, kind: str) -> Json:
        # The usual type of a 503 would tell the client that waiting helps.
        kind = _OVER_BUDGET if self.code == _OVER_BUDGET else kind
        return {"type": kind, "code": self.code, "message": self.message, "param": self.param, **self.details}


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, "invalid_request", f"{param}: {message}", param)


def too_large(message: str) -> ApiError:
    return ApiError(413, "request_too_large", message)


def from_refusal(refusal: Refusal | Stopping, names: Mapping[str, str]) -> ApiError:
    """`names` gives a dialect's own name for each field of the internal request."""
    match refusal:
        case Invalid(field=name, message=message):
            return invalid(names.get(name, name), message)
        case TooLong(tokens=tokens, context=context, index=index):
            # Clients match these words in order to compact. The maximum is below `tokens`, since a reply needs room.
            message = (
                f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum. "
                f"This model's maximum context length is {context} tokens, reply included. "
                "Compact the conversation, or restart the server with a larger --context if the model allows one."
            )
            details = {"prompt_tokens": tokens, "context_tokens": context}
            param = names.get("messages", "messages") + ("" if index is None else f".{index}")
            return ApiError(400, TOO_LONG, message, param, details=details)
        case InputTooLong(index=index, tokens=tokens, context=context, truncatable=truncatable):
            param = f"{names['texts']}.{index}" if truncatable or "query" not in names else names["query"]
            counted = f"makes an input of {tokens} tokens, and the model reads at most {context}"
            step = 'Split it, or send "truncate": true to have its end cut off.' if truncatable else "Shorten it."
            details = {"prompt_tokens": tokens, "context_tokens": context}
            return ApiError(400, TOO_LONG, f"{param}: {counted}. {step}", param, details=details)
        case OverBudget(estimated=estimated, available=available, limit=limit):
            step = "Shorten its longest text" if "texts" in names else "Compact the conversation"
            message = (
                f"This request needs {format_size(estimated)} of memory, and the budget of {format_size(limit)} "
                f"leaves {format_size(available)}. {step}, or restart the server with --kv-bits 8 "
                "or a larger --memory-budget."
            )
            details = {"estimated_bytes": estimated, "available_bytes": available, "limit_bytes": limit}
            return ApiError(503, _OVER_BUDGET, message, headers=_NO_RETRY, details=details)
        case QueueFull(limit=limit):
            message = f"The queue is full, with {limit} requests waiting. Try again in a few seconds."
            return ApiError(503, "queue_full", message, headers=_RETRY_SOON)
        case Stopping():
            message = "The server is shutting down. Send the request again once it is back."
            return ApiError(503, "server_stopping", message, headers=_RETRY_SOON)
        case WeightsChanged(model=model):
            message = (
                f"The weights of {model} changed on disk, and the old ones are no longer loaded, so this reply "
                "cannot go on. Send the request again for a reply from the new ones."
            )
            return ApiError(503, "weights_changed", message, headers=_RETRY_SOON)
        case Broken(message=message):
            return ApiError(500, "server_error", message, headers=_NO_RETRY)
