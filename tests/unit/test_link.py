import pytest
import trio
import trio.testing
from pydantic import ValidationError

from lungfish import link as links
from lungfish.link import BacklogError, open_link, socket_pair
from lungfish.message import Bulk, Message
from lungfish.messages.ends import ActorName, End


class Note(Message):
    text: str
    tokens: bytes = b""
    weight: float = 0.0


class Crate(Bulk):
    label: str


END = End[Note | Crate, Note | Crate](peer="runner", receives=Note | Crate)
PEER = ActorName(role="runner")


def test_messages_arrive_whole_and_in_order_from_any_thread():
    sent = [
        Note(text='{"a"}\n\U0001f41f', tokens=bytes(range(256)), weight=float("-inf")),
        Crate(label="larger than the socket's buffer", payload=bytes(range(256)) * 40_000),
        Crate(label="empty"),
        *(Note(text=str(number)) for number in range(500)),
    ]

    async def exchange():
        left, right = socket_pair()
        async with open_link(left, PEER, END) as one, open_link(right, PEER, END) as other:
            await trio.to_thread.run_sync(lambda: [one.send(message) for message in sent])
            return [await anext(other) for _ in sent]

    assert trio.run(exchange) == sent


def test_a_peer_that_dies_in_the_middle_of_a_message_leaves_only_the_whole_ones():
    async def exchange():
        left, right = socket_pair()
        async with open_link(right, PEER, END) as survivor:
            async with open_link(left, PEER, END) as doomed:
                doomed.send(Note(text="whole"))
                doomed.send(Crate(label="cut", payload=bytes(50_000_000)))
            survivor.send(Note(text="to nobody"))
            return [message async for message in survivor]

    assert trio.run(exchange) == [Note(text="whole")]


def test_the_error_for_a_malformed_message_does_not_quote_it():
    with pytest.raises(ValidationError, match="weight") as error:
        Note(text="", weight="a prompt")
    assert "a prompt" not in str(error.value)


def test_the_backlog_for_a_peer_that_never_reads_is_bounded(monkeypatch):
    monkeypatch.setattr(links, "MAX_BACKLOG", 100_000)

    async def flood():
        left, right = socket_pair()
        with right:
            async with open_link(left, PEER, END) as link:
                with pytest.raises(BacklogError):
                    [link.send(Note(text="x" * 10_000)) for _ in range(1000)]

    trio.run(flood)
