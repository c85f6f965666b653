"""Takes in a body that only its images have made too long, by leaving the oldest of them out before it is parsed.

Codex sends every screenshot again with each turn, and after a 413 it can neither go on nor compact. Anthropic's clients
keep to the same limit as ours by themselves.
"""

import re
from typing import Any

from quart_trio.wrappers import TrioRequest

from lungfish.api.body import MAX_BYTES
from lungfish.api.errors import ApiError, too_large
from lungfish.api.images import DROPPED_URL
from lungfish.sizes import format_size

MAX_WITH_IMAGES = 8 * MAX_BYTES
_ROUTES = ("/v1/chat/completions", "/v1/responses")
# Leaving one more out changes the prompt from there on, so it is done for several turns at once.
_STEP = MAX_BYTES // 4
_DATA_URL = re.compile(rb'url"\s{0,64}:\s{0,64}"(data:image)')  # Inside a string, the quotes would be escaped.


class LimitedRequest(TrioRequest):
    def __init__(self, method: str, scheme: str, path: str, *arguments: Any, **options: Any) -> None:
        options["max_content_length"] = MAX_WITH_IMAGES if path.rstrip("/") in _ROUTES else MAX_BYTES
        super().__init__(method, scheme, path, *arguments, **options)


def too_long() -> ApiError:
    return too_large(f"The body is larger than {format_size(MAX_BYTES)}. Send a shorter request.")


def within_limit(body: bytes) -> bytes:
    """It reads no more than the limit of what is not an image."""
    if (excess := len(body) - MAX_BYTES) <= 0:
        return body
    wanted = -(-excess // _STEP) * _STEP
    kept, start, dropped = [], 0, 0
    while dropped < wanted and (found := _DATA_URL.search(body, start, dropped + MAX_BYTES)):
        if (end := body.find(b'"', found.end())) < 0:
            break
        if dropped >= excess and not _DATA_URL.search(body, end):
            break  # The newest is not given up only to round.
        kept += [body[start : found.start(1)], DROPPED_URL.encode()]
        start, dropped = end, dropped + end - found.start(1) - len(DROPPED_URL)
    if dropped < excess:
        raise too_long()
    return b"".join([*kept, body[start:]])
