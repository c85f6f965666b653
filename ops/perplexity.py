"""Compares a model's perplexity as a runner computes it with that of mlx-lm's code in float32, on the same weights.

    python -m ops.perplexity MODEL_FOLDER [--passages N] [--tokens N]

The passages are from Python's language reference and its standard library, in turn. It exits 1 if the two
perplexities differ by over 1%.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from lungfish.engine.backends import Backend, select_backend
from lungfish.logs import configure_logging
from lungfish.settings import ModelSpec, Settings
from ops.benchmark.texts import Texts

LARGEST_CHANGE = 0.01


def passages_of(model: Path, count: int, tokens: int) -> list[list[int]]:
    from tokenizers import Tokenizer

    texts, tokenizer = Texts(model, "perplexity"), Tokenizer.from_file(str(model / "tokenizer.json"))
    return [tokenizer.encode((texts.prose, texts.code)[number % 2](tokens)).ids for number in range(count)]


def scored(logits, passage: list[int]) -> np.ndarray:
    """A row for each token after the first: its log-probability, and the token that was likeliest in its place."""
    import mlx.core as mx

    from lungfish.engine.arrays import to_host

    rows = to_host(logits.astype(mx.float32))[:-1]
    rows = rows - rows.max(axis=-1, keepdims=True)
    logprobs = rows[np.arange(len(rows)), passage[1:]] - np.log(np.exp(rows).sum(axis=-1))
    return np.stack([logprobs, rows.argmax(axis=-1)], axis=1)


def by_lungfish(settings: Settings, backend: Backend, passages: list[list[int]]) -> np.ndarray:
    from lungfish.engine.forward.batch import Batch
    from lungfish.engine.loading import prepare

    loaded = prepare(settings.model, settings, backend)
    batches = (Batch.of([(loaded.layout.new_state(), passage)]) for passage in passages)
    return np.concatenate([scored(loaded.forward(it).logits, own) for it, own in zip(batches, passages, strict=True)])


def by_mlx_lm(spec: ModelSpec, backend: Backend, passages: list[list[int]]) -> np.ndarray:
    import mlx.core as mx

    from lungfish.engine.loading import open_model
    from lungfish.engine.reference import in_float32

    model, _ = open_model(spec)
    with in_float32(model, backend):
        return np.concatenate([scored(model(mx.array([passage]))[0], passage) for passage in passages])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ops.perplexity", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512, help="in each passage")
    arguments = parser.parse_args()
    passages = passages_of(arguments.model, arguments.passages, arguments.tokens)
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(model=ModelSpec(name=arguments.model.name, path=arguments.model), home=Path(home))
        configure_logging(settings, "perplexity")
        backend = select_backend(settings)  # Before MLX is imported.
        exact = by_mlx_lm(settings.model, backend, passages)
        found = by_lungfish(settings, backend, passages)
    expected, perplexity = (np.exp(-scores[:, 0].mean()) for scores in (exact, found))
    change, agreed = perplexity / expected - 1, np.mean(exact[:, 1] == found[:, 1])
    print(f"{len(found):,} tokens: mlx-lm in float32 {expected:.3f}, Lungfish {perplexity:.3f} ({change:+.2%}).")
    print(f"The likeliest token is the same in {agreed:.1%} of places.")
    return int(not abs(change) <= LARGEST_CHANGE)


if __name__ == "__main__":
    sys.exit(main())
