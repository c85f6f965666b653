"""The order of the work. The server, the weighing and mlx-lm take turns, so the model need fit only once."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from lungfish.message import Json
from lungfish.messages.entry import BLOCK
from lungfish.messages.selftest import Compare, Peak, Precision, Reference, Reply, Speed, Weigh
from lungfish.selftest import verdicts
from lungfish.selftest.child import ask
from lungfish.selftest.prompts import Prompts
from lungfish.selftest.scratch import Scratch, TrialError
from lungfish.selftest.server import Server, serving
from lungfish.selftest.trials import Resumed, Trials
from lungfish.selftest.verdicts import Tolerance, Verdict
from lungfish.settings import Settings

CHECKS = ("server", "logits", "cache", "resume", "memory", "speed")

_OWN_KILL = "actor died: runner: signal SIGKILL"
_NOT_RUN = Verdict(False, "not run, after another failure")


class Run:
    """A trial that breaks fails its own check, and the others go on where they can."""

    def __init__(
        self, scratch: Scratch, settings: Settings, progress: Callable[[str], object], hide: Callable[[str], str]
    ) -> None:
        """`hide` takes what is private out of errors and warnings."""
        self.notes: list[str] = []
        self.served: Json = {}  # The model's part of `/status`, after the trials.
        self._scratch, self._settings, self._progress = scratch, settings, progress
        self._hide = hide
        self._verdicts: dict[str, Verdict] = {}
        self._prompt: tuple[int, ...] = ()
        self._replies: dict[str, Reply] = {}
        self._resumed: Resumed | None = None
        self._speed: Speed | None = None
        self._precision: Precision = "half"

    def check(self, variables: Mapping[str, str]) -> dict[str, Verdict]:
        """`variables` give a server the same settings."""
        prompts = Prompts(self._settings.model)
        began = time.monotonic()
        with (
            self._trial("starting a server", "server"),
            serving(self._scratch, variables, self._settings.api_key) as it,
        ):
            try:
                self._try(it, prompts, time.monotonic() - began)
            finally:
                logged = Counter(it.program.notes()) - Counter([_OWN_KILL])
                self.notes = list(map(self._hide, logged))
        if self._prompt:
            with self._trial("weighing a request", "memory"):
                self._weigh()
        if "alone" in self._replies:
            with self._trial("running mlx-lm", "logits"):
                self._compare()
        return {name: self._verdicts.get(name, _NOT_RUN) for name in CHECKS}

    @contextmanager
    def _trial(self, doing: str, check: str) -> Iterator[None]:
        self._progress(doing)
        try:
            yield
        except TrialError as error:
            self._verdicts.setdefault(check, Verdict(False, self._hide(str(error))))

    def _try(self, server: Server, prompts: Prompts, start_seconds: float) -> None:
        trials = Trials(server, prompts)
        self._prompt = trials.prompt
        with self._trial("asking for replies", "logits"):
            self._replies["alone"] = trials.reply()
            if trials.batches:
                self._replies["in a batch"] = trials.batched()
        with self._trial("asking again", "cache"):
            self._replies["warm"] = trials.reply()
        with self._trial("timing the server", "speed"):
            self._speed = trials.speed()
        with self._trial("killing its runner", "resume"):
            self._resumed = trials.resumed()
            self._replies["resumed"] = self._resumed.reply
        restarts: Counter[str] = Counter()
        status = server.status()
        self.served = status["models"][0]
        for actor in status["actors"]:
            restarts[actor["role"]] += actor["restarts"]
        self._verdicts["server"] = verdicts.server(restarts, f"ready in {start_seconds:.0f} s; {trials.path}")

    def _weigh(self) -> None:
        length = len(self._prompt) // BLOCK * BLOCK or len(self._prompt)
        peak = ask(self._scratch, Weigh(settings=self._settings, prompt=length), Peak)
        self._verdicts["memory"], self._precision = verdicts.memory(peak), peak.precision

    def _compare(self) -> None:
        replies = self._replies
        question = Compare(
            settings=self._settings, replies=tuple(replies.values()), precision=self._precision, prompt=self._prompt
        )
        reference = ask(self._scratch, question, Reference)
        expected = dict(zip(replies, reference.expected, strict=True))
        tolerance = Tolerance.of(reference.expected, reference.experts)
        cold = {name: (reply, expected[name]) for name, reply in replies.items() if name not in ("warm", "resumed")}
        self._verdicts.setdefault("logits", verdicts.logits(cold, tolerance))
        if "warm" in replies:
            self._verdicts["cache"] = verdicts.warm(replies["warm"], expected["warm"], replies["alone"], tolerance)
        if self._resumed:
            self._verdicts["resume"] = verdicts.resume(self._resumed, expected["resumed"], tolerance)
        if self._speed:
            self._verdicts["speed"] = verdicts.speed(self._speed, reference.speed)
