"""The runner of the simulation. It computes nothing, but is strict.

It holds the tokens behind every piece of state, refuses a command that a real runner could not follow, and counts its
memory apart from the ledger.
"""

import zlib
from collections import deque
from dataclasses import dataclass, field

from lungfish.messages import runner
from lungfish.messages.footprint import MAX_SCORED
from lungfish.messages.job import Job, Logprobs
from lungfish.tokens import pack, unpack


def next_token(tokens):
    return zlib.crc32(pack([len(tokens), tokens[0], *tokens[-8:]])) % 1000


def undisturbed(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


@dataclass
class Live:
    job: Job
    tokens: list
    computed: int
    reserved: int
    halted: bool = False
    snapshots: set = field(default_factory=set)

    @property
    def keyed(self):
        prompt = unpack(self.job.keyed_prompt())
        return prompt + self.tokens[len(prompt) :]

    @property
    def unseen(self):
        return [image for image in self.job.images if image.end > self.computed]

    def chunk_end(self, wanted):
        return next((it.end for it in self.job.images if it.whole and it.start < wanted < it.end), wanted)


class Runner:
    def __init__(self, world, index, model):
        self.world, self.index, self.model = world, index, model
        self.footprint, self.stamp = world.footprint, world.stamp
        self.setup = model + (self.stamp or "")
        self.commands, self.reports, self.arriving = deque(), deque(), deque()
        self.live, self.ram, self.admitted = {}, {}, set()
        self.leases = ()
        self.up_at = world.now + world.load_seconds  # None once it has said hello.
        self.busy_until = 0.0  # In one long step.
        self.unplanned, self.shared = 0, frozenset()
        self.ordered, self.asked_after = 0, {}

    def hello(self):
        self.up_at = None
        self.commands.clear()
        self.reports.clear()
        self.leases = ()
        for live in self.live.values():
            live.halted = True
            live.snapshots.clear()
        self.reports.append(
            runner.Hello(
                model=self.model,
                stamp=self.stamp,
                setup=self.setup,
                device="cpu",
                compute_path="simulated",
                steps="fast",
                drafter=self.world.drafter,
                reuse=self.world.reuse,
                context_limit=100_000,
                ceiling=self.world.ceiling if self.world.budgeted else 10 * self.world.ceiling,
                reading=self.reading(),
                footprint=self.footprint,
                held=tuple(entry for entry, _ in self.ram.values()),
                shared=self.shared,
                parked=tuple(
                    runner.Parked(attempt=n, tokens=pack(s.keyed[: s.computed])) for n, s in self.live.items()
                ),
            )
        )

    def reading(self):
        world = self.world
        resident, ours = (0, 0) if world.budgeted else (self.memory, world.memory)
        spare = world.ceiling - world.taken_by_others - ours
        return runner.Reading(resident=resident, spare=spare, unplanned=self.unplanned)

    @property
    def memory(self):
        """An entry takes its room as soon as its bytes come, however long the step in hand."""
        entries = {entry.key: entry for entry, _ in (*self.ram.values(), *self.arriving)}
        size = self.footprint.weights + sum(map(self.footprint.entry, entries.values()))
        size += self.footprint.shared(self.shared) + sum(self.footprint.extras(s.job) for s in self.live.values())
        size += sum(self.footprint.seeing(s.unseen) for s in self.live.values())
        return size + sum(
            self.footprint.state(s.reserved) + len(s.snapshots) * self.footprint.snapshot for s in self.live.values()
        )

    def cut(self, live, entry):
        assert entry.end <= live.computed
        if entry.kind == "checkpoint" and self.world.reuse == "checkpoints":
            assert entry.end == live.computed or entry.end in live.snapshots
        return entry, live.keyed[: entry.end]

    def obey(self, command):
        live = self.live.get(getattr(command, "attempt", None))
        match command:
            case runner.Start():
                self.start(command)
            case runner.Plan():
                self.leases = command.leases
            case runner.Halt() if live:
                self.halt(command.attempt)
            case runner.Keep(entries=entries) if not live:
                self.reports.append(runner.Missed(keys=tuple(entry.key for entry in entries)))
            case runner.Keep(entries=entries):
                self.ram |= {entry.key: self.cut(live, entry) for entry in entries}
                live.snapshots -= {entry.end for entry in entries if entry.kind == "checkpoint"}
            case runner.Forget() if live:
                live.snapshots.discard(command.position)
            case runner.Release(keep=entries):
                assert live.halted
                self.ram |= {entry.key: self.cut(live, entry) for entry in entries}
                del self.live[command.attempt]
            case runner.Drop(keys=keys):
                for key in keys:
                    assert self.ram.pop(key, None) or self.world.faulted or key in self.admitted, "freed twice"
            case runner.DropShared(names=names):
                assert not any(names & each.job.shared(each.computed) for each in self.live.values() if not each.halted)
                self.shared -= names
            case runner.Save(entry=entry):
                if held := self.ram.get(entry.key) or (live and self.cut(live, entry)):
                    self.world.disk_orders.append((self.setup, *held))
                    self.world.written += 1
                else:
                    assert self.world.faulted, "saved what it does not hold"
                    self.reports.append(runner.Missed(keys=(entry.key,)))
            case runner.Sync():
                self.reports.append(runner.Freed())
        self.world.check_memory()

    def start(self, start):
        tokens = unpack(start.job.prompt + start.reply)
        keyed, computed = unpack(start.job.keyed_prompt() + start.reply), 0
        if all(key in self.ram for key in start.restore):
            for entry, state in (self.ram[key] for key in start.restore):
                assert (entry.start, state) == (computed, keyed[: entry.end])
                computed = entry.end
            assert not computed or self.world.reuse == "anywhere" or entry.kind == "checkpoint"
        else:
            assert self.world.faulted, "restored what it does not hold"
            self.reports.append(runner.Missed(keys=tuple(key for key in start.restore if key not in self.ram)))
        assert computed < len(tokens)
        for key in start.take:
            self.ram.pop(key, None)
        live = Live(start.job, tokens, computed, start.reserved)
        if all(image.file for image in live.unseen):
            self.shared |= start.job.shared(computed)
            self.live[start.attempt] = live
        else:
            self.reports.append(runner.Faulted(attempts=(start.attempt,), cause="miss", message="no file"))

    def halt(self, attempt):
        live = self.live[attempt]
        if not live.halted:
            live.halted = True
            self.reports.append(runner.Halted(attempt=attempt, computed=live.computed))

    def admit(self):
        entry, state = self.arriving.popleft()
        self.ram[entry.key] = entry, state
        self.admitted.add(entry.key)
        self.reports.append(runner.Loaded(entry=entry, usable=True))

    def _may_arrive(self):
        return self.asked_after.get(self.arriving[0][0].key, 0) <= self.ordered - len(self.commands)

    def run(self, steps):
        if self.world.now < self.busy_until:
            return
        # An entry comes on a link of its own, so it may pass the orders that were sent after it was asked for.
        while self.commands:
            while self.arriving and self.world.random.random() < 0.5 and self._may_arrive():
                self.admit()
            self.obey(self.commands.popleft())
        while self.arriving:
            self.admit()
        for _ in range(steps):
            if not self.step():
                break

    def step(self):
        advances, chunk, done, logits = [], None, [], 0
        for lease in self.leases:
            live = self.live.get(lease.attempt)
            if (
                not live
                or live.halted
                or live.computed >= lease.until
                or (chunk and len(live.tokens) - live.computed > 1)
            ):
                continue
            if live.job.id in self.world.poison:
                return self.world.kill_runner(self.index)
            live.reserved = max(live.reserved, lease.reserved)
            stops = [position for position in lease.snapshots if position > live.computed]
            end = min(live.chunk_end(live.computed + lease.chunk), len(live.tokens), lease.until, *stops)
            scores = ()
            if live.job.scores_prompt and live.computed + 1 < len(live.tokens) == len(unpack(live.job.prompt)):
                end = min(end, live.computed + MAX_SCORED, len(live.tokens) - 1)
                scores = tuple(Logprobs(chosen=at + 1, top=()) for at in range(live.computed, end))
                logits = self.footprint.scoring(len(scores))
            assert end == live.chunk_end(end), "told to stop inside an image"
            if len(live.tokens) - live.computed > 1:
                tokens = end - live.computed
                chunk = runner.Chunk(tokens=tokens, context=end, seconds=self.world.chunk_seconds(tokens, end), peak=0)
                self.world.prefilled += tokens
            live.computed = end
            live.snapshots |= {end} & set(stops)
            advance = runner.Advance(attempt=lease.attempt, computed=end, prompt_logprobs=scores)
            if end == len(live.tokens):
                position = end - len(unpack(live.job.prompt))
                live.tokens.append(next_token(live.tokens))
                token = {"position": position, "tokens": pack(live.tokens[-1:])}
                advance = advance.model_copy(update=token | self.world.drafts)
                done += [lease.attempt] * (position + 1 == live.job.max_tokens)
            advances.append(advance)
        if advances:
            self.world.check_memory(self.footprint.prefill(chunk.tokens, chunk.context) + logits if chunk else 0)
            self.reports.append(runner.Stepped(advances=tuple(advances), chunk=chunk))
        for attempt in done:
            self.halt(attempt)
        return bool(advances)

    def run_out_of_memory(self):
        self.busy_until = 0.0
        self.run(0)
        if attempts := tuple(attempt for attempt, live in self.live.items() if not live.halted):
            self.world.faulted = True
            self.live = {attempt: live for attempt, live in self.live.items() if live.halted}
            self.reports.append(runner.Faulted(attempts=attempts, cause="memory", message="out of memory"))
