"""Judges a soak: every reply against an undisturbed server's, and what each process holds against its start."""

import json
from dataclasses import dataclass

import psutil

from lungfish.sizes import format_size
from ops.soak.clients import MODELS, STRUCTURED, Exchange, stream
from ops.soak.faults import ROLES
from tests.support.server import wait_until

NEAR_TIE = 1e-4
RESIDENT_SLACK = 48 << 20  # Allocators keep what the largest request so far needed.
DESCRIPTOR_SLACK = 2  # Persistence opens its folders once a second.
FAILURES_TO_GIVE_UP = 3


@dataclass(frozen=True)
class Census:
    processes: int
    resident: dict[str, int]
    descriptors: dict[str, int]

    @staticmethod
    def take(server):
        """Once the server is idle and whole. One that never gives back its slots or memory times out here."""
        # So that both models are loaded, each with the tables of its grammars.
        for model in MODELS:
            body = {"model": model, "messages": [{"role": "user", "content": "?"}], "max_tokens": 1} | STRUCTURED
            assert (exchange := stream(server.url, Exchange(body))).outcome == "whole", exchange.detail

        def settled():
            status = server.status()
            busy = status["running"] + status["queued"] + status["memory"]["live"] + status["cache"]["unsaved"]
            ready = {actor["role"] for actor in status["actors"] if actor["ready"]}
            return not busy and ready >= {*ROLES, "spare"} and status

        actors = wait_until(settled, "an idle server")["actors"]
        processes = {
            f"{it['role']} {it['model'] or ''}".strip(): psutil.Process(it["pid"])
            for it in actors
            if it["role"] in ROLES
        }
        processes["supervisor"] = psutil.Process(server.process.pid)
        return Census(
            len(server.children()),
            {role: process.memory_info().rss for role, process in processes.items()},
            {role: process.num_fds() for role, process in processes.items()},
        )

    def growth_since(self, start):
        if self.processes > start.processes:
            yield f"processes grew from {start.processes} to {self.processes}"
        for role, before in start.resident.items():
            if self.resident[role] > before + RESIDENT_SLACK:
                yield f"{role} grew from {format_size(before)} to {format_size(self.resident[role])}"
        for role, before in start.descriptors.items():
            if self.descriptors[role] > before + DESCRIPTOR_SLACK:
                yield f"{role} went from {before} descriptors to {self.descriptors[role]}"


def unexcused_ending(exchange, faults):
    """Only a front's death may cut a stream, and only the retry rule may fail one."""
    during = [fault for fault in faults if fault.started <= exchange.ended and exchange.started <= fault.ended]
    hit = [fault.role for fault in during if fault.kind in ("kill", "freeze")]
    match exchange.outcome:
        case "whole":
            return _flaw(exchange)
        case "cut" if "front" not in hit:
            return f"a stream was cut while the front lived: {exchange.detail}"
        case "error" if hit.count("runner") < FAILURES_TO_GIVE_UP:
            return f"a request failed: {exchange.detail}"
    return None


def _flaw(exchange):
    body, text = exchange.body, exchange.text
    if len(text) != body["max_tokens"] and not ("response_format" in body and _is_a_note(text)):
        return f"a reply has {len(text)} of {body['max_tokens']} tokens"
    if body.get("logprobs") and exchange.scored != text:
        return f"a reply of {len(text)} tokens has log-probabilities for {len(exchange.scored)}"
    return None


def _is_a_note(text):
    try:
        return json.loads(text).keys() == {"note", "done"}
    except ValueError:
        return False


def compare(exchange, url):
    """Returns "same", "near tie" or "wrong". A token of these models is one character."""
    body = exchange.body | {"max_tokens": len(exchange.text)}
    expected = stream(url, Exchange(body)).text
    if expected == exchange.text:
        return "same"
    # It was a near tie if the slightest push makes the undisturbed server choose that token too.
    parted = next(at for at, token in enumerate(exchange.text) if token != expected[at : at + 1])
    upto = exchange.text[: parted + 1]
    pushed = body | {"max_tokens": len(upto), "logit_bias": {ord(upto[-1]): NEAR_TIE}}
    return "near tie" if stream(url, Exchange(pushed)).text == upto else "wrong"
