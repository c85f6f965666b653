"""The front on real sockets and links, with the test in the place of admission and the scheduler."""

import functools
import json
import socket
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import httpx
import trio
import trio.testing

from lungfish.api import server, writer
from lungfish.api.server import HttpServer
from lungfish.front.front import Front
from lungfish.front.stream import MAX_UNREAD
from lungfish.link import open_link
from lungfish.messages import admission, scheduler
from lungfish.messages.control import ActorList, ActorStatus
from lungfish.messages.ends import ActorName
from lungfish.messages.footprint import Capacity, Footprint
from lungfish.messages.job import Image, Job, Sampling
from lungfish.messages.refusal import Broken, OverBudget
from lungfish.messages.reply_format import ReplyFormat
from lungfish.messages.retries import Retries
from lungfish.messages.scheduler import (
    Accepted,
    Cancel,
    Failed,
    Generated,
    Interrupted,
    NotOpened,
    Open,
    Opened,
    Pause,
    Prefilled,
    Resubmit,
    Submit,
)
from lungfish.settings import ModelSpec, Settings
from lungfish.tokens import pack, unpack
from tests.support.http import (
    CHAT,
    COMPLETIONS,
    COUNT,
    MESSAGES,
    REPLYING,
    RESPONSES,
    body_for,
    error_of,
    frames,
    raw_request,
)
from tests.support.models import EOS, tiny_model

PROMPT_TOKENS = 10
FOOTPRINT = Footprint(**{name: 1 for name, field in Footprint.model_fields.items() if field.is_required()})
CAPACITY = Capacity(context=10**6, max_running=4, budget=10**9, footprint=FOOTPRINT)


class Call:
    def __init__(self):
        self.done = trio.Event()

    async def result(self):
        await self.done.wait()
        return self.response


class Rig:
    def __init__(self, home, nursery, stack):
        self.nursery, self.stack = nursery, stack
        self.front = Front(Settings(model=ModelSpec(name="m", path=tiny_model()), home=home, drain_timeout=0.05))
        listener = socket.create_server(("127.0.0.1", 0))
        stack.callback(listener.close)
        self.address = listener.getsockname()
        self.server = HttpServer(self.front, listener, lambda: None)
        self.http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{self.address[1]}", trust_env=False, verify=False)
        self.http.timeout = None
        stack.push_async_callback(self.http.aclose)
        self.front.update_actors(ActorList(actors=(ActorStatus(role="admission", pid=1, restarts=0, ready=True),)))
        nursery.start_soon(self.server.run)

    @asynccontextmanager
    async def _peer(self, client, front_end, peer_end):
        """Leaving it is the peer's death."""
        ours, theirs = socket.socketpair()
        gone = trio.Event()

        async def attach():
            async with open_link(theirs, ActorName(role=front_end.peer), front_end) as link:
                await client.attach(link)
            gone.set()

        self.nursery.start_soon(attach)
        async with open_link(ours, ActorName(role="front"), peer_end) as link:
            yield link
        await gone.wait()

    def admission(self):
        return self._peer(self.front.admission, admission.TO_ADMISSION, admission.TO_FRONT)

    def scheduler(self):
        return self._peer(self.front.scheduler, scheduler.TO_SCHEDULER, scheduler.TO_FRONT)

    def admit_everything(self):
        async def admit():
            async with self.admission() as link:
                async for asked in link:
                    if isinstance(asked, admission.Withdraw):
                        continue
                    job = Job(
                        id=asked.id,
                        model="m",
                        prompt=pack(range(PROMPT_TOKENS)),
                        max_tokens=asked.max_tokens,
                        stop_tokens={EOS},
                        sampling=Sampling(seed=asked.seed),
                    )
                    link.send(admission.Admitted(id=asked.id, job=job, reply_format=ReplyFormat()))

        self.nursery.start_soon(admit)

    def post(self, route, **fields):
        call = Call()

        async def post():
            call.response = await self.http.post(route, json=body_for(route, **fields))
            call.done.set()

        self.nursery.start_soon(post)
        return call

    async def post_without_reading(self, route, **fields):
        client = trio.socket.socket()
        self.stack.callback(client.close)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        await client.connect(self.address)
        stream = trio.SocketStream(client)
        await stream.send_all(raw_request(route, body_for(route, **fields)))
        return stream


def with_rig(test):
    async def run(home, patch):
        with trio.fail_after(60):
            async with AsyncExitStack() as stack, trio.open_nursery() as nursery:
                rig = Rig(home, nursery, stack)
                rig.patch = patch.setattr
                await test(rig)
                nursery.cancel_scope.cancel()

    @functools.wraps(test, assigned=("__name__",))
    def wrapper(tmp_path, monkeypatch):
        trio.run(run, tmp_path, monkeypatch)

    del wrapper.__wrapped__
    return wrapper


async def submitted(link):
    """The id of the next request, once its model has been opened."""
    while isinstance(message := await anext(link), Open):
        link.send(Opened(model="m", capacity=CAPACITY))
    assert isinstance(message, Submit)
    return message.job.id


async def accept(link):
    link.send(Accepted(id=(id := await submitted(link))))
    return id


def say(link, id, position, text, end=False):
    link.send(Generated(id=id, position=position, tokens=pack([*text.encode(), *[EOS] * end])))


async def flood(link, id):
    """Generates far more than a connection's buffers hold, and returns how many tokens that was."""
    tokens = 16 * MAX_UNREAD
    say(link, id, 0, "x" * tokens)
    assert await anext(link) == Pause(id=id, paused=True)
    return tokens


@with_rig
async def test_a_new_scheduler_is_told_of_every_live_request_in_order(rig):
    rig.admit_everything()
    async with rig.scheduler() as link:
        running = rig.post(COMPLETIONS, tokens=50)
        first = await accept(link)
        rig.post(COMPLETIONS)
        second = await accept(link)
        rig.post(COMPLETIONS)
        third = await submitted(link)
        link.send(Prefilled(id=first, computed=4, cached=4))
        link.send(Interrupted(id=first, retries=Retries(failures=2, furthest=4)))
        say(link, first, 0, "abc")
        link.send(Interrupted(id=second, retries=Retries(failures=1, furthest=6)))
        link.send(Prefilled(id=second, computed=6, cached=0))
    async with rig.scheduler() as link:
        opened, *again = [await anext(link) for _ in range(4)]
        assert isinstance(opened, Open)
        assert [(type(each), each.job.id) for each in again] == [(Resubmit, first), (Resubmit, second), (Submit, third)]
        assert (bytes(unpack(again[0].reply)), again[0].retries) == (b"abc", Retries(failures=0, furthest=12))
        assert again[1].retries == Retries(failures=1, furthest=6)
        link.send(Prefilled(id=first, computed=10, cached=10))
        say(link, first, 1, "bcde", end=True)
        answer = (await running.result()).json()
    assert answer["choices"][0]["text"] == "abcde"
    assert (answer["usage"]["completion_tokens"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]) == (6, 4)


@with_rig
async def test_a_gap_in_the_tokens_is_an_error_and_not_a_shorter_text(rig):
    rig.admit_everything()
    async with rig.scheduler() as link:
        call = rig.post(CHAT, tokens=50)
        id = await accept(link)
        say(link, id, 1, "b", end=True)
        assert await anext(link) == Cancel(id=id)
        assert (await call.result()).status_code == 500


@with_rig
async def test_the_front_is_busy_only_while_a_request_is_in_progress(rig):
    rig.admit_everything()
    async with rig.scheduler() as link:
        assert not rig.front.busy
        call = rig.post(CHAT)
        id = await accept(link)
        assert rig.front.busy
        say(link, id, 0, "a", end=True)
        await call.result()
        await trio.testing.wait_all_tasks_blocked()
        assert not rig.front.busy


@with_rig
async def test_a_stop_string_cancels_the_request_and_later_tokens_are_not_counted(rig):
    rig.admit_everything()
    async with rig.scheduler() as link:
        call = rig.post(MESSAGES, tokens=50, stop_sequences=["cd"])
        id = await accept(link)
        say(link, id, 0, "abcdefg")
        assert await anext(link) == Cancel(id=id)
        answer = (await call.result()).json()
    assert (answer["content"][0]["text"], answer["stop_sequence"], answer["usage"]["output_tokens"]) == ("ab", "cd", 4)


@with_rig
async def test_images_that_no_longer_fit_are_admitted_once_more_with_the_memory_that_is_left(rig):
    budgets, image = [], Image(digest="d", runs=((1, 2),), size=(1, 1), patches=1)
    async with rig.admission() as admitter, rig.scheduler() as link:
        call = rig.post(CHAT)
        await anext(link)
        link.send(Opened(model="m", capacity=CAPACITY))
        for _ in range(2):
            asked = await anext(admitter)
            budgets.append(asked.capacity.budget)
            fields = {"prompt": pack(range(3)), "max_tokens": 1, "stop_tokens": (), "sampling": Sampling(seed=0)}
            job = Job(id=asked.id, model="m", images=(image,), **fields)
            admitter.send(admission.Admitted(id=asked.id, job=job, reply_format=ReplyFormat()))
            link.send(Failed(id=await submitted(link), refusal=OverBudget(estimated=9, available=6, limit=7)))
        assert (await call.result()).status_code == 503
    assert budgets == [CAPACITY.budget, FOOTPRINT.weights + 6]


@with_rig
async def test_a_request_that_cannot_fit_is_refused_before_any_streaming_header(rig):
    rig.admit_everything()
    async with rig.scheduler() as link:
        for route in REPLYING:
            call = rig.post(route, stream=True)
            link.send(Failed(id=await submitted(link), refusal=OverBudget(estimated=9, available=6, limit=7)))
            response = await call.result()
            error = error_of(response, route)
            assert (response.status_code, error["type"]) == (503, "request_memory_budget_exceeded")
            assert (error["estimated_bytes"], error["available_bytes"], error["limit_bytes"]) == (9, 6, 7)
            assert response.headers["x-should-retry"] == "false"


@with_rig
async def test_a_failure_follows_the_text_that_came_before_it(rig):
    rig.admit_everything()
    async with rig.scheduler() as link:
        call = rig.post(COMPLETIONS, tokens=50, stream=True)
        id = await accept(link)
        say(link, id, 0, "ab")
        link.send(Failed(id=id, refusal=Broken(message="It broke.")))
        *chunks, last = frames((await call.result()).text)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "ab"
    assert last["error"]["message"] == "It broke."


@with_rig
async def test_a_model_that_cannot_be_opened_is_tried_again_for_the_next_request(rig):
    async with rig.scheduler() as link:
        for _ in range(2):
            call = rig.post(CHAT)
            assert isinstance(await anext(link), Open)
            link.send(NotOpened(model="m", message="Its weights are damaged."))
            assert error_of(await call.result(), CHAT)["message"] == "Its weights are damaged."


@with_rig
async def test_a_request_that_keeps_killing_admission_fails_alone(rig):
    async with rig.admission() as link:
        guilty = rig.post(COUNT, text="guilty")
        await anext(link)
        innocent = rig.post(COUNT, text="innocent")
        await anext(link)
    async with rig.admission() as link:
        await anext(link)
        await anext(link)
    async with rig.admission() as link:
        assert (await anext(link)).prompt.turns[0].text == "guilty"
    assert (await guilty.result()).status_code == 500
    async with rig.admission() as link:
        link.send(admission.Counted(id=(await anext(link)).id, tokens=7))
        assert (await innocent.result()).json() == {"input_tokens": 7}


@with_rig
async def test_a_question_whose_client_has_left_is_withdrawn_and_not_asked_again(rig):
    async with rig.admission() as link:
        client = await rig.post_without_reading(COUNT, text="gone")
        asked = await anext(link)
        await client.aclose()
        assert await anext(link) == admission.Withdraw(id=asked.id)
    async with rig.admission() as link:
        rig.post(COUNT, text="here")
        assert (await anext(link)).prompt.turns[0].text == "here"


@with_rig
async def test_a_client_that_stops_reading_is_paused_and_loses_nothing(rig):
    rig.admit_everything()
    async with rig.scheduler() as link:
        client = await rig.post_without_reading(COMPLETIONS, tokens=10**6, stream=True)
        id = await accept(link)
        tokens = await flood(link, id)
        other = rig.post(COMPLETIONS, tokens=1)
        say(link, await accept(link), 0, "y")
        assert (await other.result()).json()["choices"][0]["text"] == "y"
    async with rig.scheduler() as link:
        assert [type(await anext(link)) for _ in range(3)] == [Open, Resubmit, Pause]
        received = b""
        while received.count(b'"text":"x"') < tokens:
            received += await client.receive_some(1 << 20)
        assert await anext(link) == Pause(id=id, paused=False)


@with_rig
async def test_a_client_that_never_reads_again_is_dropped(rig):
    rig.patch(server, "STALL_TIMEOUT", 2.0)
    rig.admit_everything()
    async with rig.scheduler() as link:
        await rig.post_without_reading(CHAT, tokens=10**6, stream=True)
        id = await accept(link)
        await flood(link, id)
        assert await anext(link) == Cancel(id=id)


@with_rig
async def test_a_stream_is_kept_alive_while_there_is_no_scheduler(rig):
    rig.patch(writer, "KEEP_ALIVE", 0.01)
    rig.admit_everything()
    async with rig.scheduler() as link:
        client = await rig.post_without_reading(CHAT, stream=True)
        await accept(link)
    received = b""
    while received.count(b'"delta":{}') < 3:
        received += await client.receive_some()
    assert received.startswith(b"HTTP/1.1 200")
    assert (await rig.http.get("/health")).status_code == 503
    assert (await rig.http.get("/status")).json()["actors"][0]["role"] == "admission"


@with_rig
async def test_a_silent_stream_of_ollamas_gets_empty_pieces(rig):
    rig.patch(writer, "KEEP_ALIVE", 0.01)
    rig.patch(writer, "_START_PATIENCE", 0)
    rig.admit_everything()
    async with rig.scheduler() as link:
        rig.nursery.start_soon(accept, link)
        body = {"prompt": "a", "options": {"num_predict": 9}}
        async with rig.http.stream("POST", "/api/generate", json=body) as it, aclosing(it.aiter_lines()) as lines:
            piece = json.loads(await anext(lines))
    assert (piece["response"], piece["done"]) == ("", False)


@with_rig
async def test_a_stream_that_waits_long_to_be_accepted_is_kept_alive_and_then_answered_or_refused(rig):
    rig.patch(writer, "KEEP_ALIVE", 0.01)
    rig.patch(writer, "STATUS_PATIENCE", 0.01)
    rig.admit_everything()

    async def after_keep_alives(link, go_on):
        async with rig.http.stream("POST", RESPONSES, json=body_for(RESPONSES, stream=True)) as response:
            pieces, text = response.aiter_text(), ""
            while text.count("event: response.in_progress") < 3:
                text += await anext(pieces)
            await go_on(link)
            return frames(text + "".join([piece async for piece in pieces]))[-1]["response"]

    async def answer(link):
        say(link, await accept(link), 0, "ab", end=True)

    async def refuse(link):
        link.send(Failed(id=await submitted(link), refusal=OverBudget(estimated=9, available=6, limit=7)))

    async with rig.scheduler() as link:
        answered = await after_keep_alives(link, answer)  # Its model is not open yet.
        refused = await after_keep_alives(link, refuse)
    assert (answered["output"][0]["content"][0]["text"], answered["usage"]["input_tokens"]) == ("ab", PROMPT_TOKENS)
    assert refused["error"]["code"] == "request_memory_budget_exceeded"


@with_rig
async def test_status_is_answered_while_the_scheduler_is_frozen(rig):
    async with rig.scheduler():
        assert (await rig.http.get("/status")).status_code == 200
        assert (await rig.http.get("/metrics")).status_code == 200


@with_rig
async def test_draining_ends_what_is_left_with_an_error_in_its_dialect(rig):
    rig.admit_everything()
    async with rig.scheduler() as link:
        streamed = rig.post(MESSAGES, tokens=50, stream=True)
        say(link, await accept(link), 0, "a")
        unaccepted = rig.post(CHAT)
        await submitted(link)
        await rig.server.drain()
        late = rig.post(CHAT)
        assert frames((await streamed.result()).text)[-1]["error"]["type"] == "overloaded_error"
        for call in (unaccepted, late):
            response = await call.result()
            assert (response.status_code, response.headers["retry-after"]) == (503, "2")


@with_rig
async def test_a_long_wait_for_a_whole_answer_is_filled_with_blanks(rig):
    rig.patch(writer, "KEEP_ALIVE", 0.01)
    rig.patch(writer, "STATUS_PATIENCE", 0.01)
    rig.admit_everything()
    async with rig.scheduler() as link:

        async def answer(last_word):
            async with rig.http.stream("POST", COMPLETIONS, json=body_for(COMPLETIONS, tokens=1)) as response:
                pieces = response.aiter_bytes()
                assert (await anext(pieces)).isspace()
                link.send(last_word(await accept(link)))
                try:
                    return json.loads(b"".join([piece async for piece in pieces]))["choices"][0]["text"]
                except httpx.RemoteProtocolError:
                    return "broken off"

        assert await answer(lambda id: Generated(id=id, position=0, tokens=pack([ord("a")]))) == "a"
        assert await answer(lambda id: Failed(id=id, refusal=Broken(message="It broke."))) == "broken off"
