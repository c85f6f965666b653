"""The two bounds on a server's speed: the model's loop with no server around it, and reading its weights once.

It runs in a process of its own, since a back end must be chosen before MLX is imported. It answers each line
of input with one of JSON: a number of streams with their rate, and an empty line with the bandwidth.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lungfish.engine.backends import select_backend
from lungfish.logs import configure_logging
from lungfish.settings import ModelSpec, Settings

PROBE_BYTES = 2**30  # Far more than any cache holds.


def loop_rate(loaded, streams: int, prompt: int, reply: int) -> float:
    import mlx.core as mx

    from lungfish.engine.forward.batch import Batch, Row

    def step(tokens, rows):
        output = loaded.forward(Batch(tokens, rows))
        for row in rows:
            row.state.commit(row.length)
        return output

    rows = [Row(loaded.layout.new_state(), 1) for _ in range(streams)]
    for row in rows:
        row.state.reserve(prompt + reply + 1)
        ids = mx.random.randint(0, loaded.vocabulary, (prompt,)).astype(mx.uint32)
        mx.eval(step(ids, [Row(row.state, prompt, wants_logits=False)]).state)
    evaluate = mx.async_eval if loaded.backend.pipelined else mx.eval
    tokens = mx.full(streams, 100, mx.uint32)
    began = time.perf_counter()
    for _ in range(reply):
        output = step(tokens, rows)
        previous, tokens = tokens, _greedy(output.logits)
        evaluate(tokens, output.state)
        previous.tolist()
    tokens.tolist()
    seconds = time.perf_counter() - began
    loaded.forward.separate()
    return streams * reply / seconds


def _greedy(logits):
    import mlx.core as mx

    from lungfish.engine.arrays import to_host

    if mx.default_device().type == mx.cpu:  # MLX's own argmax is slow there.
        return mx.array(to_host(logits.astype(mx.float32)).argmax(axis=-1), mx.uint32)
    return mx.argmax(logits, axis=-1)


def bandwidth() -> float:
    """Bytes a second, in the fastest of a few passes over a large array."""
    import mlx.core as mx
    import numpy as np

    on_cpu = mx.default_device().type == mx.cpu
    probe = np.ones(PROBE_BYTES // 4, np.uint32) if on_cpu else mx.contiguous(mx.ones(PROBE_BYTES // 4))
    threads = os.cpu_count() or 1
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(6):
            began = time.perf_counter()
            if on_cpu:
                list(pool.map(np.max, np.array_split(probe, threads)))
            else:
                mx.eval(probe.sum())
            seconds.append(time.perf_counter() - began)
    return PROBE_BYTES / min(seconds)


def bytes_read_in_a_step(model) -> int:
    """Too many for a mixture of experts, which reads only some of them."""
    from mlx.utils import tree_flatten

    sizes = {name: array.nbytes for name, array in tree_flatten(model.parameters())}
    has_own_head = any("lm_head" in name for name in sizes)
    return sum(size for name, size in sizes.items() if not (has_own_head and "embed_tokens" in name))


def main(model: str, home: str, prompt: str, reply: str) -> None:
    settings = Settings(model=ModelSpec(name=model, path=Path(model)), home=Path(home))
    configure_logging(settings, "bare")
    backend = select_backend(settings)
    from lungfish.engine.loading import prepare

    loaded = prepare(settings.model, settings, backend)
    for line in sys.stdin:
        if line.strip():
            answer = loop_rate(loaded, int(line), int(prompt), int(reply))
        else:
            speed = bandwidth()
            limit = speed / bytes_read_in_a_step(loaded.model)
            answer = {"bandwidth": speed, "limit": limit, "compute_path": backend.compute_path}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
