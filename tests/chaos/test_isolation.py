"""One request never holds up the others."""

import select
from contextlib import ExitStack

import psutil

from lungfish.chat.compiler import CPU_SECONDS
from tests.support.http import CHAT, body_for, connect, raw_request
from tests.support.models import tiny_model
from tests.support.server import Server, wait_until

CLIENTS = 40  # More than admission takes on at once.


def held_to(schema):
    return body_for(CHAT, response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def slow_schema(word):
    return {"allOf": [{"type": "string", "pattern": f"{word}{number}"} for number in range(100)]}


def test_slow_schemas_hold_up_no_plain_request_and_are_dropped_with_their_clients(tmp_path):
    with Server(tiny_model(), home=tmp_path / "home") as server:
        admission = psutil.Process(server.actor("admission")["pid"])
        with ExitStack() as clients:
            requests = [raw_request(CHAT, held_to(slow_schema(f"w{number}x"))) for number in range(CLIENTS)]
            waiting = [clients.enter_context(connect(server.url, request)) for request in requests]
            wait_until(admission.children, "the compiler")
            assert server.http.post(CHAT, json=body_for(CHAT)).status_code == 200
            assert len(select.select(waiting, [], [], 0)[0]) < CLIENTS / 4
        assert server.http.post(CHAT, json=held_to({"type": "null"})).status_code == 200
        assert admission.cpu_times().children_user < CLIENTS / 4 * CPU_SECONDS
        assert server.actor("admission")["restarts"] == 0
