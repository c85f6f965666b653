"""One soak. A restart hides a leak, so it runs in rounds, each of which lets one role outlive all the faults."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from ops.soak.clients import MODELS, Client, words
from ops.soak.faults import ROLES, Saboteur
from ops.soak.verdict import Census, compare, unexcused_ending
from tests.support.models import tiny_model, wordy_model
from tests.support.pressure import MIB, RunnersMemory
from tests.support.server import Server, wait_until

CLIENTS = 4
# Small enough that both tiers evict all the time, and that requests queue.
FLAGS = ("--prompt-cache", "3MiB", "--disk-cache", "8MiB", "--max-running-requests", 3, "--heartbeat", 0.25)
# In MiB. Both models fit, and with a wordy one they are short of room whenever it runs a few requests with schemas.
BUDGET, WORDY_BUDGET = 300, 450


def soak(kind, seed, faults, seconds, folder, wordy=True):
    """Stops at `faults` or after `seconds`, then checks the replies. It passed if the report has no problems."""
    dice, models = random.Random(seed), (tiny_model(kind), wordy_model() if wordy else tiny_model())
    budget = (WORDY_BUDGET if wordy else BUDGET) * MIB
    system_prompts = [words(dice, length) for length in (40, 300, 700)]
    with (
        _server(models, folder / "soaked", *FLAGS, "--memory-budget", budget) as server,
        RunnersMemory(server) as memory,
    ):
        clients = [Client(server.url, dice.random(), system_prompts) for _ in range(CLIENTS)]
        saboteur = Saboteur(server, clients, dice)
        with _conversing(clients):
            wait_until(lambda: all(len(client.exchanges) > 1 for client in clients), "the warm-up")
        censuses = [Census.take(server)]
        started = time.monotonic()
        for number, spared in enumerate(ROLES, start=1):
            goal, deadline = faults * number / len(ROLES), started + seconds * number / len(ROLES)
            with _conversing(clients):
                while len(saboteur.faults) < goal and time.monotonic() < deadline:
                    _await_progress(clients, dice.choice((1, 1, 10, 40, 150)))
                    saboteur.strike(spared)
            censuses.append(Census.take(server))
        crashes = server.logged("crashed")

    exchanges = [exchange for client in clients for exchange in client.exchanges]
    undisturbed = _server(models, folder / "undisturbed", "--prompt-cache", 0, "--disk-cache", 0)
    with undisturbed, ThreadPoolExecutor(CLIENTS) as pool:
        spoken = [exchange for exchange in exchanges if exchange.text]
        verdicts = Counter(pool.map(lambda exchange: compare(exchange, undisturbed.url), spoken))

    problems = [problem for exchange in exchanges if (problem := unexcused_ending(exchange, saboteur.faults))]
    problems += [problem for census in censuses for problem in census.growth_since(censuses[0])]
    problems += [f"{line['role']} crashed: {line.get('exception')}" for line in crashes]
    problems += [f"{verdicts['wrong']} replies are wrong"] if verdicts["wrong"] else []
    problems += [f"the runners held {memory.peak} bytes, past the budget of {budget}"] if memory.peak > budget else []
    return {
        "model": kind,
        "seed": seed,
        "faults": len(saboteur.faults),
        "faults_by_kind": Counter(f"{fault.kind} {fault.role or ''}".strip() for fault in saboteur.faults),
        "requests": Counter(exchange.outcome for exchange in exchanges),
        "requests_by_model": Counter(exchange.body["model"] for exchange in exchanges),
        "requests_with": {
            field: sum(field in it.body for it in exchanges) for field in ("response_format", "logprobs")
        },
        "replies": verdicts,
        "reply_tokens": sum(len(exchange.text) for exchange in exchanges),
        "cached_tokens": sum(exchange.cached for exchange in exchanges),
        "budget_mib": budget >> 20,
        "runners_peak_mib": memory.peak >> 20,
        "processes": [census.processes for census in censuses],
        "resident_mib": {role: [it.resident[role] >> 20 for it in censuses] for role in censuses[0].resident},
        "descriptors": {role: [it.descriptors[role] for it in censuses] for role in censuses[0].descriptors},
        "problems": problems,
    }


def _server(models, home, *flags):
    home.mkdir()
    tables = (f"[models.{name}]\npath = '{path}'\n" for name, path in zip(MODELS, models, strict=True))
    (home / "models.toml").write_text("".join(tables))
    return Server(MODELS[0], *flags, home=home)


@contextmanager
def _conversing(clients):
    stop = Event()
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(client.converse, stop) for client in clients]
        try:
            yield
        finally:
            stop.set()
    for conversation in running:
        conversation.result()


def _await_progress(clients, tokens):
    def heard():
        return sum(len(exchange.text) for client in clients for exchange in client.exchanges)

    goal = heard() + tokens
    wait_until(lambda: heard() >= goal, "the streams to go on")
