"""The prompt cache on a real server. Cold replies come from no state at all."""

import json
import random
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from statistics import mean

import mlx.core as mx
import psutil
import pytest
from mlx_lm.utils import load_model
from safetensors import safe_open

from lungfish.cache.files import cache_root
from lungfish.engine.state import Layout
from lungfish.messages.entry import BLOCK
from lungfish.scheduling.checkpoints import INTERVAL
from tests.support.http import CHAT, frames
from tests.support.models import CONTROL, tiny_model
from tests.support.server import Server, wait_until
from tests.support.streams import background, computed, replied, saved

REPLY = 16
WRITTEN = "lungfish_cache_written_bytes_total"
NARROW = {"num_attention_heads": 1, "num_key_value_heads": 1}  # Long prompts then cost little.
STATES = {
    "plain": ("llama", 16),
    "quantised": ("llama", 4),
    "window": ("gemma3_text", 16),
    "recurrent": ("qwen3_5", 16),
    "mla": ("deepseek_v3", 16),
}


def words(seed, length):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz   ", k=length))


def chat(system, *turns):
    roles = ("user", "assistant")
    return [{"role": "system", "content": system}] + [{"role": roles[n % 2], "content": t} for n, t in enumerate(turns)]


@cache
def reference(state):
    kind, bits = STATES[state]
    model, _ = load_model(tiny_model(kind, **NARROW))
    return model, Layout(model, bits)


def cold(state, messages):
    start, end = (256 + CONTROL.index(token) for token in ("<|im_start|>", "<|im_end|>"))
    tokens = [t for turn in messages for t in (start, *f"{turn['role']}\n{turn['content']}".encode(), end, 10)]
    tokens += [start, *b"assistant\n"]
    model, layout = reference(state)
    caches, reply = layout.new_state().caches(), ""
    for at in range(0, len(tokens), BLOCK):
        logits = model(mx.array([tokens[at : at + BLOCK]]), cache=caches)
    while len(reply) < REPLY:
        reply += chr(logits[0, -1].argmax().item())
        logits = model(mx.array([[ord(reply[-1])]]), cache=caches)
    return reply


def serve(state, home, *flags):
    kind, bits = STATES[state]
    return Server(tiny_model(kind, **NARROW), "--kv-bits", bits, "--heartbeat", 0.3, *flags, home=home, gated=True)


def body(messages, tokens=REPLY):
    return {"model": "tiny", "messages": messages, "max_tokens": tokens, "temperature": 0}


def ask(server, messages, tokens=REPLY):
    """The reply, and the share of the prompt that was reused."""
    answer = server.http.post(CHAT, json=body(messages, tokens)).raise_for_status().json()
    usage = answer["usage"]
    share = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
    return answer["choices"][0]["message"]["content"], share


def reused(server, state, messages):
    """The share that was reused for a reply that equals the cold one."""
    reply, share = ask(server, messages)
    assert reply == cold(state, messages)
    return share


def streamed(server, messages, tokens):
    """A future of the text. It is read meanwhile, since the server pauses a reply that nobody reads."""

    def read():
        with server.http.stream("POST", CHAT, json=body(messages, tokens) | {"stream": True}) as response:
            events = (event for line in response.iter_lines() for event in frames(line))
            return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])

    return background(read)


def await_saved(server):
    server.wait_for(saved(replied()))


def delete_folder(server):
    await_saved(server)
    with suppress(FileNotFoundError):
        shutil.rmtree(cache_root(server.home).rename(server.home / "deleted"))


def stored(server):
    return set(cache_root(server.home).glob("*/*.safetensors"))


@pytest.mark.parametrize("state", STATES)
def test_warm_replies_equal_cold_ones_from_ram_and_after_every_process_is_killed(state, tmp_path):
    length = 2950
    system, question = words("system", length), words("question", 20)
    with serve(state, tmp_path / "home") as server:
        reply, share = ask(server, chat(system, question))
        assert share == 0
        retried, share = ask(server, chat(system, question))
        assert (retried, share > 0.9) == (reply, True)
        assert server.status()["cache"]["ram"]["hit_tokens"] > 0.9 * length
        await_saved(server)
    with serve(state, tmp_path / "home") as server:
        wait_until(lambda: server.status()["cache"]["ram"]["entries"], "the newest conversation to be warmed")
        assert reused(server, state, chat(system, question, reply, "And then?")) > 0.9
        assert reused(server, state, chat(system, "Another chat.")) > 0.9
        assert ask(server, chat(system, question))[0] == reply


def test_forty_short_turns_write_few_checkpoints_and_survive_a_kill_once_idle(tmp_path):
    system, turns = words("forty", 300), []
    with serve("window", tmp_path / "home") as server:
        for turn in range(40):
            turns.append(words(turn, 10))
            turns.append(ask(server, chat(system, *turns), tokens=4)[0])
        await_saved(server)
        written = server.status()["cache"]["written_bytes"]
        [counter] = (line for line in server.http.get("/metrics").text.splitlines() if line.startswith(WRITTEN))
        assert float(counter.split()[1]) == written
    sizes = {"block": [], "checkpoint": []}
    for path in stored(server):
        with safe_open(path, "np") as file:
            sizes[json.loads(file.metadata()["entry"])["kind"]].append(path.stat().st_size)
    assert sum(sizes["checkpoint"]) <= written - sum(sizes["block"]) <= 15 * mean(sizes["checkpoint"])
    with serve("window", tmp_path / "home") as server:
        assert reused(server, "window", chat(system, *turns, "And then?")) > 0.9


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """One running server for each kind of state that is asked for. With no RAM tier, every hit is the disk's."""
    with ExitStack() as stack:
        yield cache(
            lambda state: stack.enter_context(serve(state, tmp_path_factory.mktemp(state), "--prompt-cache", 0))
        )


@pytest.mark.parametrize(
    ("state", "prompt", "killed_at", "allowed"),
    [("plain", 3000, 650, 2 * BLOCK), ("window", 900, 300, INTERVAL), ("recurrent", 1100, 70, INTERVAL)],
)
def test_a_runner_killed_mid_reply_recomputes_only_the_tail(servers, state, prompt, killed_at, allowed):
    server, messages, reply = servers(state), chat(words("mid-reply", prompt), "Go on."), killed_at + 30
    with server.gate(reply=killed_at):
        future = streamed(server, messages, reply)
        before = server.wait_for(saved(replied(killed_at)))["counters"]
        server.signal("runner")
    text = future.result()
    after = server.status()["counters"]
    assert after["resumed_streams"] == before["resumed_streams"] + 1
    assert 0 < after["recomputed_tokens"] - before["recomputed_tokens"] <= allowed
    assert after["prefill_tokens"] - before["prefill_tokens"] <= allowed
    delete_folder(server)
    assert ask(server, messages, reply) == (text, 0)


@pytest.mark.parametrize(("state", "on_disk"), [("plain", INTERVAL + BLOCK), ("recurrent", INTERVAL)])
def test_a_runner_killed_mid_prefill_goes_on_from_where_the_disk_had_got_to(servers, state, on_disk):
    server, messages = servers(state), chat(words("mid-prefill", 1800), "Go on.")
    with server.gate(computed=1400):
        future = streamed(server, messages, REPLY)
        before = server.wait_for(saved(computed(1400)))
        server.signal("runner")
    text = future.result()
    afterwards = server.status()["counters"]["prefill_tokens"] - before["counters"]["prefill_tokens"]
    assert afterwards == before["requests"][0]["prompt_tokens"] - 1 - on_disk
    delete_folder(server)
    assert ask(server, messages) == (text, 0)


@pytest.mark.parametrize("state", ["plain", "window"])
def test_edited_shortened_and_branched_histories_get_their_cold_replies(servers, state):
    server, system = servers(state), words("histories", 600)
    history = [words(turn, 150) for turn in range(5)]
    for turns in (1, 3, 5):
        ask(server, chat(system, *history[:turns]))
    await_saved(server)
    for turns in (history[:3], [*history[:2], "Edited.", *history[3:]], [*history[:4], "A branch."], ["First edited."]):
        assert reused(server, state, chat(system, *turns)) > 0.4
    assert reused(server, state, chat("X" + system[1:], *history)) == 0


@pytest.mark.parametrize("state", ["plain", "window"])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(state, tmp_path):
    chats = [chat(words("together", 1500), f"Question {number}.") for number in range(4)]
    with serve(state, tmp_path / "home") as server, ThreadPoolExecutor(len(chats)) as pool:
        replies = [reply for reply, _ in pool.map(lambda messages: ask(server, messages), chats)]
        assert server.status()["counters"]["prefill_tokens"] < 1550 + 3 * (BLOCK + 50)
    assert replies == [cold(state, messages) for messages in chats]


def test_a_cancelled_prefill_keeps_what_it_computed(servers):
    server, messages = servers("plain"), chat(words("cancelled", 2000), "Go on.")
    with server.gate(computed=1400):
        with server.http.stream("POST", CHAT, json=body(messages) | {"stream": True}):
            [request] = server.wait_for(computed(1400))["requests"]
        await_saved(server)
    assert reused(server, "plain", messages) == 1400 / request["prompt_tokens"]


def test_a_damaged_file_costs_a_miss_and_one_line_and_then_heals(servers):
    server, messages = servers("plain"), chat(words("damaged", 300), "Go on.")
    old = stored(server)
    ask(server, messages)
    await_saved(server)
    block = max(stored(server) - old, key=lambda path: path.stat().st_size)
    block.write_bytes(block.read_bytes()[:-4] + b"junk")
    assert reused(server, "plain", messages) == 0
    assert [line["file"] for line in server.logged("dropped a damaged cache file")] == [str(block)]
    await_saved(server)
    assert reused(server, "plain", messages) > 0.7


def test_a_folder_deleted_while_serving_costs_a_miss_and_fills_again(servers):
    server, messages = servers("plain"), chat(words("deleted", 600), "Go on.")
    ask(server, messages)
    delete_folder(server)
    assert reused(server, "plain", messages) == 0
    await_saved(server)
    assert reused(server, "plain", messages) > 0.7


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets one process limit another")
def test_a_disk_that_refuses_writes_costs_a_miss_and_one_line(servers):
    server, messages = servers("plain"), chat(words("full", 900), "Go on.")
    persistence = psutil.Process(server.actor("persistence")["pid"])
    limits = persistence.rlimit(resource.RLIMIT_FSIZE)
    persistence.rlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # Under a block, and over the log.
    assert [reused(server, "plain", messages) for _ in range(2)] == [0, 0]
    await_saved(server)
    persistence.rlimit(resource.RLIMIT_FSIZE, limits)
    assert len(server.logged("cannot save to the disk cache")) == 1
    wait_until(lambda: ask(server, messages)[1] > 0.7, "saving to start again")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_serving_goes_on_without_persistence_and_the_chain_has_no_hole_afterwards(servers, number):
    server, system = servers("plain"), words(f"persistence {number}", 600)
    ask(server, chat(system, "First."))
    await_saved(server)
    pid = server.signal("persistence", number)
    messages = chat(system, words("second", 600))
    reused(server, "plain", messages)
    wait_until(lambda: (new := server.actor("persistence"))["pid"] != pid and new["ready"], "a new persistence")
    wait_until(lambda: ask(server, messages)[1] > 0.8, "the whole chain to be on disk")
    assert reused(server, "plain", messages) > 0.8


def test_two_servers_in_one_home_use_each_others_entries_and_a_stop_flushes(servers):
    first, messages = servers("plain"), chat(words("shared", 1500), "Go on.")
    await_saved(first)
    known = first.status()["cache"]["disk"]["entries"]
    with serve("plain", first.home) as second:
        assert reused(second, "plain", messages) == 0
        assert second.stop() == 0
    wait_until(lambda: first.status()["cache"]["disk"]["entries"] >= known + 6, "news of the other server's writes")
    assert reused(first, "plain", messages) > 0.8
