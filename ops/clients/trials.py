"""What each client is put through. A trial returns what it saw, or raises `Failure`."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from ops.clients import scripts
from ops.clients.clients import KEY, Prompt, Session
from tests.support.server import Server, wait_until
from tests.support.vision import picture

PATIENCE = 600
LEAST_REUSE = 0.95
# Past the longest silence that any client bears: Claude Code's, on pings alone.
LONG_WAIT = 640
HEADER_PATIENCE = 300  # How long the clients wait for an answer to begin.
_START_UP = 40  # Seconds in which a client sends its first request.
_TASK = Prompt(("Please do the task.",))
_GO_ON = Prompt(("Please go on.",))
_LONG = Prompt(("Please go on. " * 300,))  # So that a summary is shorter than what it replaces.
_SCREEN = 2880, 1800


class Failure(Exception):
    pass


def loop(session: Session) -> str:
    """Writes a file with a tool, then takes a second prompt."""
    with _serving(session, scripts.writer(session.client)) as server:
        _run(session, server)
        _check_written(session)
        _run(session, server, _GO_ON, again=True)
        turns = _turns(server)
    _check(len(turns) == 3, f"{len(turns)} requests were made, and not 3")
    first, second, third = turns
    shares = [min(1, now["cached_tokens"] / before["prompt_tokens"]) for before, now in [turns[:2], (second, third)]]
    seen = f"{shares[0]:.1%} of {first['prompt_tokens']:,} tokens reused, and {shares[1]:.1%} at the next prompt"
    _check(min(shares) >= LEAST_REUSE, seen)
    return seen


def kill(session: Session) -> str:
    """The same, with the runner killed in the middle of the call."""
    with _serving(session, scripts.writer(session.client)) as server, _running(session, server) as process:

        def written() -> int:
            _check(process.poll() is None, "the client ended before the runner could be killed")
            requests = server.status().get("requests", [])
            return max((it["reply_tokens"] for it in requests if _is_turn(it) and it["reply_tokens"] > 50), default=0)

        tokens = wait_until(written, "a call", PATIENCE)
        server.signal("runner")
        _check(process.wait(PATIENCE) == 0, "the client failed")
        _check_written(session)
        _check(server.status()["counters"]["resumed_streams"] > 0, "the kill came too late to meet a stream")
        turns = _turns(server)
    _check([turn["reason"] for turn in turns] == ["tool_use", "end_turn"], "the client had to ask again")
    share = min(1, turns[1]["cached_tokens"] / turns[0]["prompt_tokens"])
    seen = f"killed about {tokens} tokens into {turns[0]['reply_tokens']}; no retry; {share:.1%} reused"
    _check(share >= LEAST_REUSE, seen)
    return seen


def overflow(session: Session) -> str:
    """Tool output takes the conversation past the context in one step, and the client must get over that unaided."""
    client = session.client
    for name in scripts.parts(client):
        (session.project / name).write_text(f"{name[-1] * 79}\n" * (scripts.PART_SIZE // 80))
    with _serving(session, scripts.reader(client), "--context", client.context) as server:
        with _running(session, server) as process:
            status = process.wait(PATIENCE)
        refusals = [line["cause"] for line in server.logged("refused")]
        _check(set(refusals) == {"context_length_exceeded"}, f"the server's refusals were {refusals}")
        _check(_went_on(server), "the client stopped at the overflow")
        _check(scripts.ANSWER in session.answer, "the client did not show the answer")
        # `opencode run` exits with 1 after any error, even one that it has recovered from.
        _check(status == 0 or client.name == "opencode", f"the client exited with {status}")
        _run(session, server, _GO_ON, again=True)
        _check(_went_on(server), "the client's next prompt failed")
    return "compacts, goes on and takes the next prompt" + (f", but exits with {status}" if status else "")


def small(session: Session) -> str:
    """The client's own instructions do not fit."""
    with _serving(session, scripts.talker(), "--context", 4096) as server, _running(session, server) as process:
        wait_until(lambda: process.poll() is not None or len(server.logged("refused")) > 10, "the client", PATIENCE)
        _check(process.poll() is not None, "the client keeps asking")
        refusals = len(server.logged("refused"))
    _check(process.returncode != 0, "the client claimed success")
    _check(bool(re.search("(?i)prompt is too long|context window", session.output)), "the client did not say why")
    return f"says so and stops; requests refused: {refusals}"


def paste(session: Session) -> str:
    """A screenshot is pasted, on a model that sees. Then come another prompt, a compaction and one more prompt."""
    prompt = session.client.paste("What is this?", _screenshot(session))
    return _with_image(session, scripts.onlooker(None), prompt, scripts.SEEN)


def paste_blind(session: Session) -> str:
    """The same, on a model that does not see."""
    prompt = session.client.paste("What is this?", _screenshot(session))
    return _with_image(session, scripts.onlooker(session.client.unseen[0]), prompt, scripts.NOTED)


def view(session: Session) -> str:
    """As paste, but the client reads the screenshot with a tool."""
    _screenshot(session)
    return _with_image(session, scripts.viewer(session.client, None), _TASK, scripts.SEEN)


def view_blind(session: Session) -> str:
    """The same, on a model that does not see."""
    _screenshot(session)
    return _with_image(session, scripts.viewer(session.client, session.client.unseen[1]), _TASK, scripts.NOTED)


def wait(session: Session) -> str:
    """The runner is frozen for longer than any client bears silence."""
    return _frozen(session, "runner", LONG_WAIT)


def late(session: Session) -> str:
    """The scheduler is frozen, so the request is not even accepted for longer than a client waits for headers."""
    return _frozen(session, "scheduler", HEADER_PATIENCE)


TRIALS = {
    trial.__name__.replace("_", "-"): trial
    for trial in (loop, kill, overflow, small, paste, paste_blind, view, view_blind, wait, late)
}
SLOW = ("wait", "late")


def _screenshot(session: Session) -> Path:
    path = session.project / scripts.SCREENSHOT
    picture(size=_SCREEN).save(path)
    return path


def _with_image(session: Session, model: Path, first: Prompt, answer: str) -> str:
    with _serving(session, model) as server:
        _check(answer in _run(session, server, first), f"the first answer was not {answer!r}")
        towers = len(server.logged("vision tower loaded"))
        _check(towers == (answer == scripts.SEEN), f"the tower was loaded {towers} times")
        _check(answer in _run(session, server, _LONG, again=True), f"the second answer was not {answer!r}")
        *_, before, later = _turns(server)
        share = min(1, later["cached_tokens"] / before["prompt_tokens"])
        _check(share >= LEAST_REUSE, f"only {share:.1%} of the prompt with the image was reused")

        _run(session, server, session.client.compact(str(model), later["prompt_tokens"]), again=True)
        _check(scripts.NOTHING in _run(session, server, _GO_ON, again=True), "the image outlived the compaction")
        refusals = [line["cause"] for line in server.logged("refused")]
    _check(not refusals, f"the server's refusals were {refusals}")
    return f"answers {answer!r} twice, with {share:.1%} of {before['prompt_tokens']:,} tokens reused; compacts; goes on"


def _frozen(session: Session, role: str, seconds: float) -> str:
    with _serving(session, scripts.talker(), "--heartbeat", "1h") as server:
        pid = server.signal(role, signal.SIGSTOP)
        with _running(session, server) as process:
            time.sleep(seconds + _START_UP)
            os.kill(pid, signal.SIGCONT)
            _check(process.wait(PATIENCE) == 0 and scripts.ANSWER in session.answer, "the client failed")
        turns = _turns(server)
    _check([turn["reason"] for turn in turns] == ["end_turn"], "the client gave up and asked again")
    waited = turns[0]["first_token_seconds"]
    _check(waited > seconds, f"the client was slow to start, and so waited only {waited:.0f} s")
    return f"waited {waited:.0f} s for its first token, with no retry"


def _serving(session: Session, model: Path, *flags: object) -> Server:
    return Server(model, *flags, home=session.folder / "server", api_key=KEY)


@contextlib.contextmanager
def _running(
    session: Session, server: Server, prompt: Prompt = _TASK, *, again: bool = False
) -> Iterator[subprocess.Popen]:
    process = session.start(server, prompt, again=again)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _run(session: Session, server: Server, prompt: Prompt = _TASK, *, again: bool = False) -> str:
    """Returns what this run added to the client's answer."""
    earlier = len(session.answer) if again else 0
    with _running(session, server, prompt, again=again) as process:
        _check(process.wait(PATIENCE) == 0, "the client failed")
    return session.answer[earlier:]


def _is_turn(request: dict) -> bool:
    """opencode also asks for a title, in a short request."""
    return request["prompt_tokens"] > 10_000


def _turns(server: Server) -> list[dict]:
    wait_until(lambda: not server.status()["requests"], "the server to be idle")
    return list(filter(_is_turn, server.logged("replied")))


def _went_on(server: Server) -> bool:
    """The last turn is an answer, and has all of the client's instructions, which a summary's request may not."""
    turns = _turns(server)
    return turns[-1]["reason"] == "end_turn" and turns[-1]["prompt_tokens"] > turns[0]["prompt_tokens"]


def _check_written(session: Session) -> None:
    path = session.project / scripts.FILE
    _check(path.exists() and path.read_text() == scripts.CONTENT, "the file is not what the model wrote")
    _check(scripts.ANSWER in session.answer, "the client did not show the answer")


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise Failure(problem)
