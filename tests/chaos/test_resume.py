"""Actors are killed and frozen under open streams, and no client can tell."""

import os
import random
import signal

import httpx
import pytest

from tests.support.models import tiny_model
from tests.support.server import Server, wait_until
from tests.support.streams import Hold, decoding, prefilling, stream

NO_CACHE = ("--prompt-cache", 0, "--disk-cache", 0)


def prompt(length):
    return "".join(random.Random(length).choices("abcdefgh ", k=length))


BODIES = [
    {"prompt": prompt(20), "max_tokens": 400, "seed": 1, "temperature": 1.0},
    {"prompt": prompt(300), "max_tokens": 400, "seed": 2, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3},
    {"prompt": prompt(6000), "max_tokens": 300, "seed": 3, "temperature": 1.2, "top_k": 20},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tiny_model(), *NO_CACHE, "--heartbeat", 0.5, home=tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    replies = [stream(server, body) for body in BODIES]
    assert [tokens for _, _, tokens in replies] == [body["max_tokens"] for body in BODIES]
    assert stream(server, BODIES[0] | {"seed": 9}) != replies[0]
    return replies


def replaced(server, role, pid):
    return (actor := server.actor(role))["pid"] != pid and actor["ready"]


@pytest.mark.parametrize("moment", [prefilling, decoding(len(BODIES))], ids=["prefill", "decode"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("role", ["runner", "scheduler", "admission"])
def test_every_stream_goes_on_unchanged(server, undisturbed, role, number, moment):
    server.wait_healthy()
    before = {actor["role"]: actor["restarts"] for actor in server.status()["actors"] if actor["role"] != "spare"}
    with Hold(server) as hold:
        futures = hold.start(BODIES)
        hold.until(moment)
        pid = server.signal(role, number)
        if role == "runner":
            hold.freeze()
    # This one arrives while the actor is down.
    assert stream(server, BODIES[0]) == undisturbed[0]
    assert [future.result() for future in futures] == undisturbed
    wait_until(lambda: replaced(server, role, pid), "the restart")
    after = {actor["role"]: actor["restarts"] for actor in server.status()["actors"] if actor["role"] != "spare"}
    assert after == before | {role: before[role] + 1}


def test_after_a_killed_front_its_work_is_cancelled_and_the_next_request_is_served(server, undisturbed):
    with Hold(server) as hold:
        [future] = hold.start([BODIES[0] | {"max_tokens": 100_000}])
        hold.until(decoding(1))
        server.signal("front")
    with pytest.raises(httpx.HTTPError):
        future.result()
    assert stream(server, BODIES[0]) == undisturbed[0]
    wait_until(lambda: not server.status()["running"], "the orphaned request to be cancelled")


def test_a_request_that_crashes_the_runner_every_time_fails_alone(server, undisturbed):
    """The runner is killed whenever it has a certain prompt, before it can get any further with it."""
    poison = {"prompt": prompt(60_000), "max_tokens": 1}
    with Hold(server) as hold:
        [bystander] = hold.start([BODIES[0]])
        hold.until(decoding(1))
        [doomed] = hold.start([poison])
        hold.freeze()
    while not doomed.done():
        status = server.status()
        runner = next(actor["pid"] for actor in status["actors"] if actor["role"] == "runner")
        if (
            any(each["prompt_tokens"] == 60_000 and each["state"] == "prefill" for each in status["requests"])
            and runner
        ):
            os.kill(pid := runner, signal.SIGKILL)
            wait_until(lambda pid=pid: server.actor("runner")["pid"] != pid, "the death to be noticed")
    with pytest.raises(AssertionError, match="runner died 3 times"):
        doomed.result()
    assert bystander.result() == undisturbed[0]


def test_a_new_scheduler_takes_over_the_runners_state(tmp_path, undisturbed):
    with Server(tiny_model(), "--disk-cache", 0, home=tmp_path) as server:
        with Hold(server) as hold:
            futures = hold.start(BODIES)
            hold.until(decoding(len(BODIES)))
            server.signal("scheduler")
        assert [future.result() for future in futures] == undisturbed
        assert server.status()["counters"]["prefill_tokens"] < 3 * 256
        assert server.actor("runner")["restarts"] == 0
