"""Decodes on MLX's own ops, as under --no-kernels, and with mlx-lm's own loop, in turns in one process.

    python -m ops.benchmark.loops MODEL_FOLDER [--streams 1 8] [--prompt 100] [--spread 7] [--reply 100] [--repeats 5]

Neither has a server around it, and both are greedy. mlx-lm has a copy of the weights to itself, and the same gated
delta kernel. Its loop is `generate_step` for one stream and `BatchGenerator` for more. Prompts differ in length: given
equal ones, `BatchGenerator` masks the gated delta rule, which then has no kernel on CUDA.
"""

import argparse
import io
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from lungfish.engine.backends import select_backend
from lungfish.settings import ModelSpec, Settings

UNTIMED = 4  # Steps in which a loop joins its batch and fills its pipeline.
# They only describe an array anew. Some of them copy it, if its layout forces them to.
VIEWS = {"Broadcast", "Depends", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "StopGradient"}
VIEWS |= {"Transpose", "Unflatten"}

Loop = Callable[[list[list[int]]], Iterator[object]]  # From prompts to steps, each of which gives all a token.


def lungfish_loop(forward, layout, pipelined: bool, prompts: list[list[int]]) -> Iterator[object]:
    import mlx.core as mx

    from lungfish.engine.forward.batch import Batch, Row

    rows = [Row(layout.new_state(), 1) for _ in prompts]
    for row, prompt in zip(rows, prompts, strict=True):
        mx.eval(forward(Batch.of([(row.state, prompt[:-1])], wants_logits=False)).state)
        row.state.commit(len(prompt) - 1)
    tokens = mx.array([prompt[-1] for prompt in prompts], mx.uint32)
    try:
        while True:
            output = forward(Batch(tokens, rows))
            previous, tokens = tokens, mx.argmax(output.logits, axis=1)
            (mx.async_eval if pipelined else mx.eval)(tokens, output.state)
            for row in rows:
                row.state.commit(1)
            yield previous.tolist()
    finally:
        forward.separate()


def mlx_lm_loop(model, prompts: list[list[int]]) -> Iterator[object]:
    import mlx.core as mx
    from mlx_lm.generate import BatchGenerator, generate_step

    if len(prompts) == 1:
        yield from generate_step(mx.array(prompts[0]), model, max_tokens=-1)
        return
    generator = BatchGenerator(model, max_tokens=2**30, prefill_batch_size=len(prompts))
    generator.insert(prompts)
    try:
        while True:
            if len(responses := generator.next_generated()) == len(prompts):
                yield responses
    finally:
        generator.close()


@contextmanager
def counting_ops() -> Iterator[Counter[str]]:
    """Counts the ops of MLX's graphs by name, as they are evaluated. A compiled kernel is one."""
    import mlx.core as mx
    from mlx.utils import tree_flatten

    counts: Counter[str] = Counter()

    def counted(evaluate, *trees):
        graph = io.StringIO()
        mx.export_to_dot(graph, *(leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)))
        counts.update(re.findall(r'label ="(\w+)"', graph.getvalue()))
        evaluate(*trees)

    with patch.multiple(mx, eval=partial(counted, mx.eval), async_eval=partial(counted, mx.async_eval)):
        yield counts


def attempt(loop: Loop, prompts: list[list[int]], reply: int) -> tuple[float, Counter[str]]:
    """Tokens a second over all streams, and the ops of one more step."""
    import mlx.core as mx

    steps = loop(prompts)
    for _ in range(UNTIMED):
        next(steps)
    began = time.perf_counter()
    for _ in range(reply):
        next(steps)
    seconds = time.perf_counter() - began
    with counting_ops() as ops:
        next(steps)
    steps.close()
    mx.synchronize()
    return len(prompts) * reply / seconds, ops


def compare(loops: dict[str, Loop], prompts: list[list[int]], reply: int, repeats: int) -> Iterator[list[object]]:
    """A row of the table for each loop. The first is Lungfish's."""
    for loop in loops.values():
        attempt(loop, prompts, UNTIMED)  # It compiles.
    rounds = [{name: attempt(loop, prompts, reply) for name, loop in loops.items()} for _ in range(repeats)]
    rates = {name: [each[name][0] for each in rounds] for name in loops}
    ours = statistics.median(next(iter(rates.values())))
    for name, own in rates.items():
        ops, rate = rounds[-1][name][1], statistics.median(own)
        speed = f"{rate:.1f} ({min(own):.1f} to {max(own):.1f})", f"{ours / rate:.2f}"
        work = sum(count for op, count in ops.items() if op not in VIEWS)
        yield [len(prompts), name, *speed, ops.total(), work, ops["GatedDeltaUpdate"]]


def loops_for(folder: Path, home: Path) -> tuple[dict[str, Loop], int]:
    """Lungfish's and mlx-lm's, and the size of the vocabulary."""
    settings = Settings(model=ModelSpec(name=folder.name, path=folder), home=home, kernels=False)
    backend = select_backend(settings)
    from lungfish.engine.backends.mlx_ops import MlxForward
    from lungfish.engine.loading import load_model
    from lungfish.engine.state import Layout

    (ours, config), (theirs, _) = (load_model(settings.model, backend, sys.maxsize) for _ in range(2))
    layout = Layout(ours)
    loops = {
        "Lungfish": partial(lungfish_loop, MlxForward(ours, layout, sys.maxsize), layout, backend.pipelined),
        "mlx-lm": partial(mlx_lm_loop, theirs),
    }
    return loops, config.get("text_config", config)["vocab_size"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", type=Path, help="a folder, such as ops.random_model writes. Its weights must fit in memory twice")
    add("--streams", type=int, nargs="+", default=[1, 8])
    add("--prompt", type=int, default=100, help="the tokens of the first stream's prompt")
    add("--spread", type=int, default=7, help="how much longer each further prompt is than the last")
    add("--reply", type=int, default=100, help="the steps that are timed")
    add("--repeats", type=int, default=5)
    add("--work", type=Path, default=Path("build/benchmark/work"), help="for compiled kernels")
    arguments = parser.parse_args()
    if min(*arguments.streams, arguments.prompt - 1, arguments.spread, arguments.reply, arguments.repeats) < 1:
        parser.error("--prompt must be at least 2, and the other numbers at least 1")
    loops, vocabulary = loops_for(arguments.model, arguments.work.resolve())
    random = np.random.default_rng(0)
    print("| streams | loop | tok/s | Lungfish's speed-up | ops in a step | not views | mx.fast's gated delta |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    for streams in arguments.streams:
        lengths = (arguments.prompt + arguments.spread * number for number in range(streams))
        prompts = [random.integers(vocabulary, size=length).tolist() for length in lengths]
        for row in compare(loops, prompts, arguments.reply, arguments.repeats):
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
