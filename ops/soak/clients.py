"""Conversations as agents hold them: shared system prompts, new turns, retries, edits and new chats."""

import json
import random
import string
import threading
import time
from dataclasses import dataclass, field

import httpx

PATIENCE = 180
MODELS = ("first", "second")
_SCHEMA = {
    "type": "object",
    "properties": {"note": {"type": "string", "minLength": 20, "maxLength": 90}, "done": {"type": "boolean"}},
    "required": ["note", "done"],
    "additionalProperties": False,
}
STRUCTURED = {"response_format": {"type": "json_schema", "json_schema": {"name": "note", "schema": _SCHEMA}}}
_OPTIONS = (STRUCTURED, {"logprobs": True, "top_logprobs": 5}, {"presence_penalty": 0.5})  # Each a time in four.


@dataclass
class Exchange:
    body: dict
    started: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    text: str = ""
    scored: str = ""  # The tokens that came with log-probabilities.
    outcome: str = "cut"  # Or "whole", "left" when the client hung up, or "error".
    detail: str = ""
    cached: int = 0


def words(dice, length):
    return "".join(dice.choices(string.ascii_lowercase + "     ", k=length))


def stream(url, exchange, leave=None):
    """Fills in the exchange. Each has its own connection, so that one that drops can be blamed on a fault."""
    body = exchange.body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        with httpx.stream(
            "POST", f"{url}/v1/chat/completions", json=body, timeout=PATIENCE, trust_env=False, verify=False
        ) as response:
            if response.status_code != 200:
                exchange.outcome, exchange.detail = "error", response.read().decode()
            else:
                _follow(response, exchange, leave)
    except httpx.TimeoutException:
        exchange.outcome, exchange.detail = "error", f"silent for {PATIENCE} s"
    except httpx.TransportError as error:
        exchange.detail = repr(error)
    exchange.ended = time.monotonic()
    return exchange


def _follow(response, exchange, leave):
    for line in response.iter_lines():
        if line == "data: [DONE]":
            exchange.outcome = "whole"
            return
        if line.startswith("data: "):
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                exchange.outcome, exchange.detail = "error", event["error"]["message"]
                return
            exchange.text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            for choice in event["choices"]:
                exchange.scored += "".join(it["token"] for it in (choice.get("logprobs") or {}).get("content") or ())
            if event.get("usage"):
                exchange.cached = event["usage"]["prompt_tokens_details"]["cached_tokens"]
        if leave and leave.is_set():
            leave.clear()
            exchange.outcome = "left"
            return


class Client:
    def __init__(self, url, seed, system_prompts):
        self.exchanges = []
        self.leave = threading.Event()
        self._url = url
        self._dice = random.Random(seed)
        self._system_prompts = system_prompts
        self._messages = []
        self._model = MODELS[0]

    def converse(self, stop):
        while True:
            self._move()
            dice = self._dice
            body = {
                "model": self._model,
                "messages": list(self._messages),
                "max_tokens": dice.choice((8, 60, 150, 300)),
                "temperature": dice.choice((0, 0.8)),
                "seed": dice.getrandbits(31),
            }
            for option in _OPTIONS:
                body |= option if dice.random() < 0.25 else {}
            self.exchanges.append(Exchange(body))
            reply = stream(self._url, self.exchanges[-1], self.leave).text
            self._messages.append({"role": "assistant", "content": reply or "..."})
            if stop.is_set():
                return

    def _move(self):
        dice = self._dice
        move = dice.choice(("turn", "turn", "turn", "retry", "edit", "new chat"))
        if move == "new chat" or not 0 < len(self._messages) < 8:
            self._messages = [{"role": "system", "content": dice.choice(self._system_prompts)}]
            [self._model] = dice.choices(MODELS, weights=(3, 1))
        elif move == "retry":
            self._messages.pop()
            return
        elif move == "edit":
            del self._messages[dice.randrange(1, len(self._messages), 2) :]
        self._messages.append({"role": "user", "content": "?" + words(dice, dice.randint(5, 400))})
