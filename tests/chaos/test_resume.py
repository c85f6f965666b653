"""Actors are killed and frozen under open streams, and no client can tell."""

import random
import signal

import httpx
import pytest

from tests.support.models import tiny_model
from tests.support.server import Server, wait_until
from tests.support.streams import computed, in_background, replied, stream

NO_CACHE = ("--prompt-cache", 0, "--disk-cache", 0)


def prompt(length):
    return "".join(random.Random(length).choices("abcdefgh ", k=length))


BODIES = [
    {"prompt": prompt(20), "max_tokens": 100, "seed": 1, "temperature": 1.0},
    {"prompt": prompt(230), "max_tokens": 100, "seed": 2, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3},
    {"prompt": prompt(3000), "max_tokens": 100, "seed": 3, "temperature": 1.2, "top_k": 20},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with Server(tiny_model(), *NO_CACHE, "--heartbeat", 0.3, home=home, gated=True) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    replies = [stream(server, body) for body in BODIES]
    assert [tokens for _, _, tokens in replies] == [body["max_tokens"] for body in BODIES]
    assert stream(server, BODIES[0] | {"seed": 9}) != replies[0]
    return replies


def replaced(server, role, pid):
    return (actor := server.actor(role))["pid"] != pid and actor["ready"]


@pytest.mark.parametrize(("limit", "replies"), [(1500, (40, 40, 0)), (4000, (40, 40, 40))], ids=["prefill", "decode"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("role", ["runner", "scheduler", "admission"])
def test_every_stream_goes_on_unchanged(server, undisturbed, role, number, limit, replies):
    server.wait_healthy()
    before = {actor["role"]: actor["restarts"] for actor in server.status()["actors"] if actor["role"] != "spare"}
    with server.gate(reply=40, computed=limit):
        futures = in_background(server, BODIES)
        server.wait_for(lambda status: replied(*replies)(status) and computed(min(limit, 3039))(status))
        pid = server.signal(role, number)
    # This one arrives while the actor is down.
    assert stream(server, BODIES[0]) == undisturbed[0]
    assert [future.result() for future in futures] == undisturbed
    wait_until(lambda: replaced(server, role, pid), "the restart")
    after = {actor["role"]: actor["restarts"] for actor in server.status()["actors"] if actor["role"] != "spare"}
    assert after == before | {role: before[role] + 1}


def test_after_a_killed_front_its_work_is_cancelled_and_the_next_request_is_served(server, undisturbed):
    with server.gate(reply=40):
        [future] = in_background(server, [BODIES[0] | {"max_tokens": 100_000}])
        server.wait_for(replied(40))
        server.signal("front")
    with pytest.raises(httpx.HTTPError):
        future.result()
    assert stream(server, BODIES[0]) == undisturbed[0]
    wait_until(lambda: not server.status()["running"], "the orphaned request to be cancelled")


def test_a_request_that_crashes_the_runner_every_time_fails_alone(server, undisturbed):
    """The runner is killed whenever it has a certain prompt, before it can get any further with it."""

    def kill_runner():
        pid = server.signal("runner")
        wait_until(lambda: replaced(server, "runner", pid), "the restart")

    with server.gate(computed=1000):
        with server.gate(reply=40):
            bystander, doomed = in_background(server, [BODIES[0], BODIES[2]])
            server.wait_for(lambda status: replied(40, 0)(status) and computed(1000)(status))
            kill_runner()
        for _ in range(2):
            server.wait_for(computed(1000))
            kill_runner()
    with pytest.raises(AssertionError, match="runner died 3 times"):
        doomed.result()
    assert bystander.result() == undisturbed[0]


def test_a_new_scheduler_takes_over_the_runners_state(tmp_path, undisturbed):
    with Server(tiny_model(), "--disk-cache", 0, home=tmp_path, gated=True) as server:
        with server.gate(reply=40):
            futures = in_background(server, BODIES)
            server.wait_for(replied(40, 40, 40))
            server.signal("scheduler")
        assert [future.result() for future in futures] == undisturbed
        assert server.status()["counters"]["prefill_tokens"] < 3 * 256
        assert server.actor("runner")["restarts"] == 0
