"""A new kind of state needs nothing but its class and its place in `KINDS`."""

import shutil
from importlib import import_module

import mlx.core as mx
import pytest
from mlx_lm.models.cache import ArraysCache, ConcatenateKVCache, KVCache

from lungfish.cache.chain import Chain
from lungfish.cache.store import Store
from lungfish.engine.arrays import nbytes
from lungfish.engine.state import RamTier, kinds, kv
from lungfish.messages.entry import BLOCK
from lungfish.tokens import pack
from tests.support.engine import Driver, mlx_lm_greedy, text
from tests.support.models import tiny_model
from tests.support.steps import step


class Concatenated(kinds.KVState):
    """Unlike any kind that exists: it grows with every token, and is stored as a snapshot."""

    cache_class = ConcatenateKVCache

    def invent(self, position, make):
        self.cache.state = kv.blank(self.like, position, make)


class OtherKV(kinds.FullKV):
    cache_class = type("OtherKVCache", (KVCache,), {})


class OtherRecurrent(kinds.Recurrent):
    cache_class = type("OtherArraysCache", (ArraysCache,), {})


@pytest.mark.parametrize(
    ("kind", "family", "make_cache", "reuse"),
    [
        (Concatenated, "llama", lambda new: [new(), KVCache()], "checkpoints"),
        (OtherKV, "llama", lambda new: [new(), new()], "anywhere"),
        (OtherRecurrent, "qwen3_5", lambda new: [new(2), KVCache()], "checkpoints"),
    ],
)
def test_a_new_kind_is_batched_sized_and_cached(kind, family, make_cache, reuse, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model(family), tmp_path / "model")
    prompts = [text(BLOCK + 40), text(9)]
    expected = mlx_lm_greedy(folder, prompts, 6)
    model_class = import_module(f"mlx_lm.models.{family}").Model
    monkeypatch.setattr(model_class, "make_cache", lambda _: make_cache(kind.cache_class))
    monkeypatch.setattr(kinds, "KINDS", [*kinds.KINDS, kind])

    driver = Driver(folder)
    replies = [driver.start(prompt, 6) for prompt in prompts]
    driver.finish()
    loaded, state = driver.loaded, driver.loaded.layout.new_state()
    assert [reply.tokens for reply in replies] == expected
    assert (type(state.layers[0]), loaded.forward.steps, loaded.layout.reuse) == (kind, "batched", reuse)

    chain = Chain(pack(prompts[0]))
    entries = [*chain.blocks, chain.checkpoint(len(prompts[0]))]
    step(loaded.forward, (state, prompts[0]))
    assert loaded.footprint.snapshot_at(state.computed) == nbytes(state.capture().arrays)
    assert loaded.footprint.state(state.computed) >= nbytes(state.arrays())

    store, tier = Store(tmp_path / "cache", 10**9, lambda news: None), RamTier(loaded.layout, loaded.setup)
    for entry in entries:
        packed = tier.export(entry, state)
        assert len(packed.payload) == loaded.footprint.entry(entry) - loaded.footprint.padding
        store.write(packed)
        assert tier.admit(store.read(loaded.setup, entry.key))
    restored = tier.restore([entry.key for entry in entries])
    assert mx.allclose(*(step(loaded.forward, (it, [65, 66]))[0] for it in (restored, state)), atol=1e-3)
