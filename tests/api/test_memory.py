"""A real server under a memory budget, and beside other programs that take memory."""

import re
import sys

import pytest

from tests.support.http import COMPLETIONS, REPLYING, body_for, error_of, frames
from tests.support.models import tiny_model
from tests.support.pressure import (
    MIB,
    OtherPrograms,
    completion,
    heavy_model,
    high_water_mark,
    refusing_memory,
    resident_sizes,
)
from tests.support.server import Server, wait_until
from tests.support.streams import in_background, replied, stream

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only on CPU is a budget a resident size")

BUDGET = 280 * MIB
BLOCK_BYTES = 8 * MIB
BODIES = [completion(700, seed, reply=8) for seed in range(9)]  # 24 MiB of KV each.


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return OtherPrograms(tmp_path_factory.mktemp("programs"))


@pytest.fixture(scope="module")
def shared(tmp_path_factory, programs):
    flags = "--memory-budget", "280MiB", "--context", 60000, "--max-running-requests", 64
    home = tmp_path_factory.mktemp("memory") / "home"
    with Server(heavy_model(), *flags, home=home, env=programs.env, gated=True) as server:
        yield server


@pytest.fixture(scope="module")
def unpressured(tmp_path_factory):
    flags = "--prompt-cache", 0, "--disk-cache", 0
    with Server(heavy_model(), *flags, home=tmp_path_factory.mktemp("calm") / "home") as calm:
        return [stream(calm, body) for body in BODIES]


@pytest.fixture
def server(shared, programs):
    yield shared
    programs.leave(None)
    wait_until(lambda: shared.status()["memory"]["ceiling"] == BUDGET, "memory to return")
    assert shared.actor("runner")["restarts"] == 0


def squeeze(server, programs, room):
    """Leaves that much beside the weights, and waits until the ledger knows."""
    left = server.status()["memory"]["weights"] + int(room)
    programs.leave(left)
    wait_until(lambda: abs(server.status()["memory"]["ceiling"] - left) < MIB, "the ceiling to fall")


def test_more_work_than_memory_holds_gets_its_unpressured_text_within_the_budget(server, unpressured):
    bodies, expected = BODIES[:8], unpressured[:8]  # 192 MiB of KV, with room for about 130.
    assert len(set(expected)) == len(bodies)
    with resident_sizes(server.actor("runner")["pid"]) as sizes:
        for _ in ("cold", "from the cache"):
            assert [reply.result() for reply in in_background(server, bodies)] == expected
    assert 0.8 * BUDGET < max(sizes) <= BUDGET


def test_a_request_that_is_refused_memory_is_retried_and_fails_alone_if_that_never_helps(server, unpressured):
    def run_short(body):
        wait_until(lambda: not server.status()["memory"]["transient"], "the writes to end")
        before = len(server.logged("a sequence failed"))
        with refusing_memory(server.actor("runner")["pid"], beyond=BLOCK_BYTES):
            response = server.http.post(COMPLETIONS, json=body).json()
        return response, [line["cause"] for line in server.logged("a sequence failed")[before:]]

    stream(server, completion(2000, seed=10, reply=1))  # Giving up its cached state makes room for the second try.
    response, causes = run_short(BODIES[8])
    assert (response["choices"][0]["text"], set(causes)) == (unpressured[8][0], {"memory"})
    response, causes = run_short(completion(2500, seed=11))
    assert "ran out of memory 3 times" in response["error"]["message"]
    assert causes == ["memory"] * 3


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("route", REPLYING)
def test_a_prompt_that_cannot_fit_alone_is_a_503_with_the_bytes(server, route, streamed):
    response = server.http.post(route, json=body_for(route, "a" * 40000, stream=streamed))
    error = error_of(response, route)
    assert response.status_code == 503
    assert "request_memory_budget_exceeded" in (error["type"], error.get("code"))
    assert error["estimated_bytes"] > 40000 * 32 * 1024 > error["limit_bytes"] == BUDGET > error["available_bytes"] > 0
    assert server.http.post(route, json=body_for(route)).status_code == 200


@pytest.mark.parametrize("route", REPLYING)
def test_a_prompt_past_the_context_is_a_400_though_it_is_over_budget_too(server, route):
    response = server.http.post(route, json=body_for(route, "a" * 70000, stream=True))
    assert response.status_code == 400
    assert "60000" in error_of(response, route)["message"]


def test_a_large_max_tokens_reserves_only_a_modest_reply(server):
    body = completion(20, seed=0, reply=32000) | {"logit_bias": {"33": 100}, "stop": "!!!"}
    assert server.http.post(COMPLETIONS, json=body).json()["choices"][0]["finish_reason"] == "stop"


def test_running_requests_are_clamped_with_a_warning(server):
    [clamped] = re.findall(r"--max-running-requests is clamped from 64 to (\d+)", server.output)
    assert 1 < int(clamped) == server.status()["models"][0]["max_running_requests"] < BUDGET / (2 * BLOCK_BYTES)


def test_the_ledger_in_status_adds_up(server):
    ledger = server.status()["memory"]
    assert (
        sum(ledger[part] for part in ("weights", "live", "cache", "transient", "free")) == ledger["ceiling"] == BUDGET
    )


def test_replies_that_outgrow_memory_are_preempted_unnoticed(server, programs):
    bodies = [completion(250, seed, reply=300) for seed in (20, 21)]  # Each starts with two blocks and ends with three.
    expected = [stream(server, body) for body in bodies]
    # No room for a fifth block. If the older reply got one, the younger could simply wait for it to end.
    squeeze(server, programs, room=4.75 * BLOCK_BYTES)
    before = server.status()["counters"]["preemptions"]
    with server.gate(reply=10):
        replies = in_background(server, bodies)
        server.wait_for(replied(10, 10))
    assert [reply.result() for reply in replies] == expected
    assert server.status()["counters"]["preemptions"] > before


def test_a_stream_sits_out_other_programs_and_goes_on_unchanged(server, programs):
    body = completion(100, seed=30, reply=3500)
    with server.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as response:
        pieces = (frame["choices"][0]["text"] for line in response.iter_lines() for frame in frames(line))
        text = next(pieces)
        programs.leave(server.status()["memory"]["weights"])
        [waiting] = wait_until(lambda: [it for it in server.status()["requests"] if it["state"] == "queued"], "a pause")
        programs.leave(None)
        while len(text) < waiting["reply_tokens"] + 50:
            text += next(pieces)
    assert text == stream(server, body | {"max_tokens": len(text)})[0]


def test_a_reply_that_cannot_go_on_alone_ends_with_advice_to_compact(server, programs):
    squeeze(server, programs, room=3 * BLOCK_BYTES)
    response = server.http.post(COMPLETIONS, json=completion(250, seed=40, reply=2000) | {"stream": True})
    *_, last = (line for line in response.text.splitlines() if "error" in line)
    assert response.status_code == 200
    assert '"text"' in response.text
    assert "Compact" in last


def test_an_idle_server_gives_up_its_cache_and_recovers_when_memory_returns(server, programs):
    body = completion(600, seed=50)
    expected = stream(server, body)
    wait_until(lambda: server.status()["memory"]["cache"], "a cached prompt")
    squeeze(server, programs, room=-MIB)
    wait_until(lambda: not server.status()["memory"]["cache"], "the cache to be given up")
    wait_until(lambda: "Other programs" in server.http.get("/health").text, "the cause")
    programs.leave(None)
    wait_until(lambda: server.status()["memory"]["ceiling"] == BUDGET, "memory to return")
    server.wait_healthy()
    assert stream(server, body) == expected


def test_without_a_context_flag_the_context_is_what_memory_holds(tmp_path):
    with Server(heavy_model(), "--memory-budget", "220MiB", home=tmp_path / "home") as server:
        context = server.status()["models"][0]["context"]
        assert 1000 < context < 4000
        assert server.http.post(COMPLETIONS, json=completion(context, seed=0)).status_code == 400
        assert stream(server, completion(context - 10, seed=0, reply=500))[1:] == (context - 10, 10)
        assert 190 * MIB < high_water_mark(server.actor("runner")["pid"]) <= 220 * MIB


def test_weights_that_cannot_fit_are_refused_with_the_numbers(tmp_path):
    output = Server(heavy_model(), "--memory-budget", "20MiB", home=tmp_path / "home").failure()
    assert re.search(r"weights .* need \d\S* MiB.*--memory-budget allows 20.0 MiB", output)
    assert "Traceback" not in output


def test_a_window_wider_than_the_models_limit_is_not_charged_whole(tmp_path):
    model = tiny_model("gemma3_text", sliding_window=2**22, max_position_embeddings=2048)
    with Server(model, "--memory-budget", "400MiB", home=tmp_path / "home") as server:
        assert server.http.post(COMPLETIONS, json=completion(2000, 0, reply=8) | {"stream": False}).status_code == 200


def test_a_budget_that_backs_no_request_fails_at_start_and_names_the_flags(tmp_path):
    # Its weights are small, and its window holds 2 GiB.
    model = tiny_model("gemma3_text", sliding_window=2**22, max_position_embeddings=2**24)
    output = Server(model, "--memory-budget", "400MiB", home=tmp_path / "home").failure()
    assert re.search(r"no running request.*--max-running-requests.*--memory-budget", output)
    assert "Traceback" not in output
