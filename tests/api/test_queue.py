"""The running limit, the queue, and clients that leave."""

from contextlib import ExitStack

import pytest

from tests.support.http import CHAT, COMPLETIONS, REPLYING, body_for, connect, error_of, raw_request
from tests.support.models import tiny_model
from tests.support.server import Server, wait_until

RUNNING, QUEUED = 2, 3
ENDLESS = 100_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--max-running-requests", RUNNING, "--max-queued-requests", QUEUED)
    with Server(tiny_model(), *flags, home=tmp_path_factory.mktemp("home")) as server:
        yield server


def states(server):
    """Of each request, by the length of its prompt."""
    return {request["prompt_tokens"]: request["state"] for request in server.status()["requests"]}


def running(server):
    return sorted(length for length, state in states(server).items() if state != "queued")


@pytest.fixture
def start(server):
    """Opens an endless request, and returns its connection once the scheduler has it."""
    with ExitStack() as connections:

        def start(length, route=COMPLETIONS, stream=False):
            before = len(states(server))
            body = body_for(route, "x" * length, ENDLESS, stream=stream)
            connection = connections.enter_context(connect(server.url, raw_request(route, body)))
            wait_until(lambda: len(states(server)) > before, "the request to be accepted")
            return connection

        yield start
    wait_until(lambda: not states(server), "every slot to be freed")


def test_exactly_the_limit_runs_and_the_rest_follow_in_order(server, start):
    lengths = [5, 4, 3, 9, 1]
    connections = [start(length) for length in lengths]
    for first, connection in enumerate(connections[:-1]):
        expected = sorted(lengths[first : first + RUNNING])
        wait_until(lambda: [states(server).get(length) for length in expected] == ["decode"] * RUNNING)  # noqa: B023
        assert running(server) == expected
        connection.close()


def test_a_full_queue_refuses_on_every_route_until_a_place_is_free(server, start):
    *_, last = [start(length) for length in range(1, RUNNING + QUEUED + 1)]
    for route in REPLYING:
        response = server.http.post(route, json=body_for(route, stream=True))
        assert (response.status_code, error_of(response, route)["code"]) == (503, "queue_full")
        assert int(response.headers["retry-after"]) <= 30
    assert server.http.post(CHAT, json=body_for(CHAT, temperature=-1)).status_code == 400
    last.close()
    wait_until(lambda: len(states(server)) < RUNNING + QUEUED)
    assert start(9, stream=True).recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_frees_its_place(server, start, state, stream):
    for length in range(1, RUNNING + 1) if state == "queued" else ():
        start(length)
    length = 30_000 if state == "prefill" else 7
    connection = start(length, stream=stream)
    wait_until(lambda: states(server)[length] == state, f"the state {state}")
    connection.close()
    wait_until(lambda: length not in states(server), "the request to be cancelled", timeout=20)
    assert server.logged("replied")[-1]["reason"] == "client_left"
