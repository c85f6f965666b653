"""The process that tries grammars: what is remembered, and what follows its death or a hang."""

import json
import signal
import threading
from contextlib import closing

import psutil
import pytest
import trio

from lungfish.chat import compiler
from lungfish.messages.admission import AdmissionError
from lungfish.messages.conversation import Conversation, UserTurn
from lungfish.messages.refusal import Broken, TooLong
from tests.support.chat import WRITE, chat_model
from tests.support.server import wait_until

SLOW = "start: %json " + json.dumps({"allOf": [{"type": "string", "pattern": f"a{number}"} for number in range(100)]})


def word(text):
    return f'start: "{text}"'


@pytest.fixture
def children(monkeypatch):
    """Each process that is started from now on. The first ones are sent the signals in `fates`."""

    class Started(list):
        fates = ()

    started, popen = Started(), psutil.Popen

    def start(*arguments, **options):
        child = popen(*arguments, **options)
        if len(started) < len(started.fates):
            child.send_signal(started.fates[len(started)])
        started.append(child)
        return child

    monkeypatch.setattr(psutil, "Popen", start)
    return started


@pytest.fixture
def fault():
    with closing(compiler.Compiler()) as own:
        yield own.fault


def test_the_latest_verdicts_are_remembered_and_no_more(fault, children, monkeypatch):
    monkeypatch.setattr(compiler, "REMEMBERED", 2)
    verdicts = {grammar: fault(grammar) for grammar in (word("a"), word("b"), word("a"), "start: missing")}
    assert [bool(it) for it in verdicts.values()] == [False, False, True]
    children[0].kill()
    assert (fault(word("a")), fault("start: missing"), len(children)) == ("", verdicts["start: missing"], 1)
    assert (fault(word("b")), len(children)) == ("", 2)


@pytest.mark.parametrize("fates", [(signal.SIGKILL, signal.SIGKILL), (signal.SIGSEGV, signal.SIGKILL)])
def test_a_valid_grammar_is_not_blamed_for_a_child_that_was_killed(fault, children, fates):
    children.fates = fates
    assert (fault(word("a")), len(children)) == ("", 3)


@pytest.mark.parametrize("padding", [0, 1 << 21], ids=["awaiting its answer", "writing to it"])
def test_a_frozen_child_is_replaced(fault, children, monkeypatch, padding):
    monkeypatch.setattr(compiler, "IDLE_TICKS", 10)
    children.fates = [signal.SIGSTOP]
    assert fault(word("a") + " " * padding) == ""
    assert not children[0].is_running()


def test_a_child_that_computes_is_not_taken_for_frozen(fault, children, monkeypatch):
    monkeypatch.setattr(compiler, "IDLE_TICKS", 10)
    monkeypatch.setattr(compiler, "CPU_SECONDS", 1.3)
    assert (fault(SLOW), len(children)) == ("it takes too long", 1)


def test_three_kills_are_the_servers_failure_and_are_not_remembered(fault, children):
    children.fates = [signal.SIGKILL] * 3
    with pytest.raises(AdmissionError) as caught:
        fault(word("a"))
    assert isinstance(caught.value.refusal, Broken)
    assert fault(word("a")) == ""


def test_a_slow_grammar_holds_up_no_other_and_its_child_ends_when_it_is_cancelled(fault, children, monkeypatch):
    monkeypatch.setattr(compiler, "CPU_SECONDS", 60)
    fault(word("a"))
    [child] = children

    def meanwhile():
        before = child.cpu_times().user
        wait_until(lambda: child.cpu_times().user > before + 0.05, "the child to compute")
        assert (fault(word("a")), len(children)) == ("", 1)
        assert (fault(word("b")), len(children)) == ("", 2)

    async def leave():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, fault, SLOW)
            await trio.to_thread.run_sync(meanwhile)
            nursery.cancel_scope.cancel()

    trio.run(leave)
    assert wait_until(lambda: child.returncode, "the child to end") == -signal.SIGKILL


def test_a_cancelled_prompt_is_not_rendered_to_its_end():
    template = chat_model("qwen3").admitter._chat.template
    begun, cancelled, read = threading.Event(), threading.Event(), []

    class Watched(dict):
        def __getitem__(self, key):
            read.append(self)
            begun.set()
            cancelled.wait()
            return super().__getitem__(key)

    messages = [Watched(role="user", content=str(number)) for number in range(1000)]

    async def leave():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, template.render, messages, [], {})
            await trio.to_thread.run_sync(begun.wait)
            nursery.cancel_scope.cancel()
            cancelled.set()

    trio.run(leave)
    assert len({id(it) for it in read}) < 200


def test_a_prompt_that_is_too_long_compiles_nothing(monkeypatch):
    tried = []
    monkeypatch.setattr(compiler, "fault", tried.append)
    conversation = Conversation(turns=[UserTurn(text="Go.")], tools=[WRITE], tool_choice="required")
    assert isinstance(chat_model("qwen3").ask(conversation, context=100), TooLong)
    assert not tried
    assert chat_model("qwen3").ask(conversation).job
    assert tried


def test_forbidding_calls_by_a_grammar_needs_no_compiler(monkeypatch):
    monkeypatch.delattr(compiler, "fault")
    strict = WRITE.model_copy(update={"strict": True})
    assert chat_model("gptoss").admit(tools=[strict], tool_choice="none").job.constraints.grammar
