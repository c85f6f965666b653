"""From a body's bytes to plain JSON values that are safe to pass on: finite, shallow, and whole Unicode."""

import json
import math
from collections.abc import Iterable
from typing import Any

from lungfish.api.errors import ApiError, Json, invalid, too_large

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 128
# The parser holds the interpreter's lock throughout, so even in a thread its work must be bounded.
MAX_VALUES = 1_000_000


def decode(body: bytes) -> Json:
    _check_values(body)
    try:
        value = json.loads(body.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise invalid("body", f"byte {error.start} is not UTF-8. Send uncompressed JSON in UTF-8.") from None
    except json.JSONDecodeError as error:
        raise invalid("body", f"not valid JSON ({error}). Send one JSON object.") from None
    except ValueError:
        raise invalid("body", "a number has thousands of digits. Send a shorter one.") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(value, dict):
        raise invalid("body", "must be a JSON object.")
    cleaned: Json = _clean(value, [])
    return cleaned


def dotted(path: Iterable[str | int]) -> str:
    return ".".join(str(part)[:64] for part in path) or "body"


def _check_values(body: bytes) -> None:
    if len(body) <= MAX_VALUES:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A member of an object has at most four quotes.
    if unescaped.count(b'"') <= 4 * MAX_VALUES:
        between_strings = b"".join(unescaped.split(b'"')[::2])
        if sum(map(between_strings.count, (b",", b"[", b"{"))) <= MAX_VALUES:
            return
    raise too_large(f"The body holds more than {MAX_VALUES} JSON values. Send a shorter request.")


def _too_deep() -> ApiError:
    return too_large(f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _clean(value: Any, path: list[str | int]) -> Any:
    match value:
        case str():
            return _whole(value)
        case float() if not math.isfinite(value):
            raise invalid(dotted(path), "must be a finite number.")
        case dict() | list() if len(path) >= MAX_DEPTH:
            raise _too_deep()
        case dict():
            return {(name := _whole(key)): _clean_member(name, item, path) for key, item in value.items()}
        case list():
            return [_clean_member(index, item, path) for index, item in enumerate(value)]
    return value


def _clean_member(key: str | int, value: Any, path: list[str | int]) -> Any:
    path.append(key)
    cleaned = _clean(value, path)
    path.pop()
    return cleaned


def _whole(text: str) -> str:
    """JavaScript clients cut strings in the middle of a surrogate pair."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
