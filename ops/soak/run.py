"""One soak. A restart hides a leak, so it runs in rounds, each of which lets one role outlive all the faults."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from ops.soak.clients import Client, words
from ops.soak.faults import ROLES, Saboteur
from ops.soak.verdict import Census, compare, unexcused_ending
from tests.support.models import tiny_model
from tests.support.server import Server, wait_until

CLIENTS = 4
# Small enough that both tiers evict all the time, and that requests queue.
FLAGS = ("--prompt-cache", "3MiB", "--disk-cache", "8MiB", "--max-running-requests", 3, "--heartbeat", 0.25)


def soak(kind, seed, faults, seconds, folder):
    """Stops at `faults` or after `seconds`, then checks the replies. It passed if the report has no problems."""
    dice, model = random.Random(seed), tiny_model(kind)
    system_prompts = [words(dice, length) for length in (40, 300, 700)]
    with Server(model, *FLAGS, home=folder / "soaked") as server:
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
    undisturbed = Server(model, "--prompt-cache", 0, "--disk-cache", 0, home=folder / "undisturbed")
    with undisturbed, ThreadPoolExecutor(CLIENTS) as pool:
        spoken = [exchange for exchange in exchanges if exchange.text]
        verdicts = Counter(pool.map(lambda exchange: compare(exchange, undisturbed.url), spoken))

    problems = [problem for exchange in exchanges if (problem := unexcused_ending(exchange, saboteur.faults))]
    problems += [problem for census in censuses for problem in census.growth_since(censuses[0])]
    problems += [f"{line['role']} crashed: {line.get('exception')}" for line in crashes]
    problems += [f"{verdicts['wrong']} replies are wrong"] if verdicts["wrong"] else []
    return {
        "model": kind,
        "seed": seed,
        "faults": len(saboteur.faults),
        "faults_by_kind": Counter(f"{fault.kind} {fault.role or ''}".strip() for fault in saboteur.faults),
        "requests": Counter(exchange.outcome for exchange in exchanges),
        "replies": verdicts,
        "reply_tokens": sum(len(exchange.text) for exchange in exchanges),
        "cached_tokens": sum(exchange.cached for exchange in exchanges),
        "processes": [census.processes for census in censuses],
        "resident_mib": {role: [it.resident[role] >> 20 for it in censuses] for role in censuses[0].resident},
        "descriptors": {role: [it.descriptors[role] for it in censuses] for role in censuses[0].descriptors},
        "problems": problems,
    }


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
