import gc
import os
import random
import shutil
from functools import cache

import mlx.core as mx
import pytest
from mlx_lm.models import mamba
from mlx_lm.models.cache import CacheList, KVCache
from mlx_lm.utils import load_model
from structlog.testing import capture_logs

from lungfish import model_files
from lungfish.cache.chain import Chain
from lungfish.cache.store import Store
from lungfish.engine.arrays import nbytes, on_cpu
from lungfish.engine.backends.cuda import generic
from lungfish.engine.state import AbsentError, Layout, RamTier, kinds, setup_of
from lungfish.memory import malloc
from lungfish.messages.entry import BLOCK
from lungfish.messages.shard import Shard
from lungfish.settings import ModelSpec
from lungfish.tokens import pack
from tests.support.models import WINDOW, tiny_adapter, tiny_model

SETUP = "5" * 32
TOKENS = random.Random(0).choices(range(32, 127), k=2 * BLOCK + 60)
CHAIN = Chain(pack(TOKENS))
KINDS = [
    ("llama", 16),
    ("llama", 4),
    ("qwen3_5", 16),
    ("qwen3_5", 8),
    ("nemotron_h", 16),
    ("gemma3_text", 8),
    ("gemma4_text", 8),
    ("gpt_oss", 16),
    ("deepseek_v3", 16),
    ("listed", 8),
    ("unknown", 16),
    ("bfloat16", 16),
    ("mamba", 16),
]


class Strange(KVCache):
    """A class that no kind of state wraps."""


class Recached:
    """A llama with other cache classes."""

    def __init__(self, make, unwrap=lambda cache: cache):
        self._model, self._make, self._unwrap = model_of("llama"), make, unwrap

    def make_cache(self):
        return [self._make() for _ in self._model.layers]

    def __call__(self, tokens, cache):
        return self._model(tokens, cache=[self._unwrap(layer) for layer in cache])


@cache
def model_of(kind):
    if kind == "listed":
        return Recached(lambda: CacheList(KVCache()), lambda cache: cache[0])
    if kind == "unknown":
        return Recached(Strange)
    if kind == "mamba":  # No attention at all, so its blocks are empty.
        mx.random.seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "state_size": 4, "conv_kernel": 4, "time_step_rank": 4}
        rest = {"vocab_size": 128, "num_hidden_layers": 1, "use_bias": False, "use_conv_bias": True}
        return mamba.Model(mamba.ModelArgs(model_type=kind, **sizes, **rest))
    model, _ = load_model(tiny_model("llama" if kind == "bfloat16" else kind))
    if kind == "bfloat16":
        model.set_dtype(mx.bfloat16)
    if mx.cuda.is_available():
        generic.install(model)  # As a runner does.
    return model


def feed(model, state, tokens, kept=None):
    state.begin(len(tokens), drafted=bool(kept))
    logits = model(mx.array([tokens]), cache=state.caches())[0, -1]
    state.commit(kept or len(tokens))
    mx.eval(logits, state.arrays())
    return logits


def go_on(model, state):
    """Both of a model's paths: one token, and several."""
    return mx.stack([feed(model, state, tokens) for tokens in ([40], [41, 42, 43], [44])]).astype(mx.float32)


def close(a, b):
    # Steps of unlike widths take unlike kernels, and a GPU's may multiply float32 with 10 bits of mantissa.
    return mx.allclose(a, b, atol=1e-3 if on_cpu() else 0.02 * b.abs().max().item()).item()


def keys(entries):
    return [entry.key for entry in entries]


def test_every_kind_of_state_has_a_model_here():
    """A kind that restores wrongly raises nothing, and only changes the reply."""
    layers = (layer for kind, _ in KINDS for layer in Layout(model_of(kind)).new_state().layers)
    assert set(map(type, layers)) == {*kinds.KINDS, kinds.Opaque}


@pytest.mark.parametrize(("kind", "bits"), KINDS)
def test_restored_state_goes_on_as_the_original_did(kind, bits, tmp_path):
    model = model_of(kind)
    layout = Layout(model, bits)
    tier, state = RamTier(layout, SETUP), layout.new_state()
    feed(model, state, TOKENS[:-1])
    feed(model, state, TOKENS[-1:])
    state.snapshot()
    expected = go_on(model, state)
    entries = [*CHAIN.blocks, CHAIN.checkpoint(len(TOKENS))]

    store = Store(tmp_path, 10**9, lambda news: None)
    for entry in entries:
        store.write(tier.export(entry, state))
    assert tier.keep(state, entries) == ()
    assert not state.snapshots
    assert close(go_on(model, tier.restore(keys(entries))), expected)

    moved = tier.restore(keys(entries), take=keys(entries[1:]))
    assert tier.held() == (entries[0],)
    assert tier.release(moved, entries) == ()
    assert close(go_on(model, tier.restore(keys(entries))), expected)

    restarted = RamTier(layout, SETUP)
    assert all(restarted.admit(store.read(SETUP, entry.key)) for entry in entries)
    assert restarted.held() == tier.held()
    assert close(go_on(model, restarted.restore(keys(entries))), expected)

    other = layout.new_state()
    feed(model, other, TOKENS[::-1])
    assert not close(go_on(model, other), expected)


@pytest.mark.parametrize("end", [5, WINDOW, BLOCK])
def test_a_window_is_restored_young_just_full_and_on_a_block_boundary(end):
    model = model_of("gemma3_text")
    layout = Layout(model)
    tier, state = RamTier(layout, SETUP), layout.new_state()
    feed(model, state, TOKENS[: end - 1])
    feed(model, state, TOKENS[end - 1 : end])
    entries = [*CHAIN.blocks[: end // BLOCK], CHAIN.checkpoint(end)]
    tier.keep(state, entries)
    loaded = RamTier(layout, SETUP)
    assert all(loaded.admit(tier.export(entry)) for entry in entries)
    assert close(go_on(model, loaded.restore(keys(entries))), go_on(model, state))


@pytest.mark.parametrize(
    ("kind", "reuse"),
    [("llama", "anywhere"), ("listed", "anywhere"), ("gpt_oss", "checkpoints"), ("unknown", "checkpoints")],
)
def test_the_layout_says_where_state_can_be_taken_up(kind, reuse):
    assert Layout(model_of(kind)).reuse == reuse


def test_state_that_cannot_be_copied_is_never_cached():
    def opaque():
        cache = Strange()
        cache.helper = object()
        return cache

    model = Recached(opaque)
    layout = Layout(model)
    state = layout.new_state()
    feed(model, state, TOKENS[:9])
    assert layout.reuse == "never"
    assert RamTier(layout, SETUP).keep(state, [CHAIN.checkpoint(9)]) == (CHAIN.checkpoint(9).key,)


def test_state_that_is_kept_outside_the_cache_is_never_cached():
    outside = {}
    model = Recached(Strange, lambda cache: outside.setdefault(cache, KVCache()))
    assert Layout(model).reuse == "never"


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3"])
def test_attention_that_cannot_read_quantised_kv_keeps_its_precision_and_says_so(kind):
    with capture_logs() as lines:
        layout = Layout(model_of(kind), 4)
    assert layout.describe() == Layout(model_of(kind)).describe()
    assert [line["event"].startswith("--kv-bits 4 applies to 0 of") for line in lines] == [True]


def test_quantised_kv_is_smaller():
    # 2 layers of keys and values, 2 heads of 32; a group of 32 also has a float32 scale and bias.
    assert [Layout(model_of("llama"), bits).kv_per_token for bits in (16, 8, 4)] == [8 * 128, 8 * 40, 8 * 24]


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5"])
def test_a_step_of_drafts_can_be_taken_back(kind):
    model = model_of(kind)
    layout = Layout(model)
    drafted, plain = layout.new_state(), layout.new_state()
    feed(model, plain, TOKENS[:51])
    feed(model, drafted, TOKENS[:50])
    feed(model, drafted, [TOKENS[50], 60, 61, 62], kept=1)
    assert (drafted.computed == 51) == layout.commits_part == (kind != "qwen3_5")
    if not layout.commits_part:
        assert drafted.computed == 50
        feed(model, drafted, TOKENS[50:51])
    assert drafted.computed == 51
    assert close(go_on(model, drafted), go_on(model, plain))


def test_entries_that_a_sequence_cannot_give_are_missed():
    model = model_of("qwen3_5")
    layout = Layout(model)
    tier, state = RamTier(layout, SETUP), layout.new_state()
    feed(model, state, TOKENS[:300])
    passed, ahead = CHAIN.checkpoint(290), CHAIN.blocks[1]
    assert tier.keep(state, [CHAIN.blocks[0], passed, ahead]) == (passed.key, ahead.key)
    assert tier.export(passed, state) is None
    with pytest.raises(AbsentError):
        tier.restore([CHAIN.blocks[0].key, passed.key], take={CHAIN.blocks[0].key})
    assert tier.held() == ()


@pytest.mark.parametrize(("kind", "bits"), [("llama", 16), ("llama", 8), ("qwen3_5", 16)])
@pytest.mark.parametrize("taken", [False, True])
def test_state_restored_with_room_goes_on_in_those_buffers_and_leaves_the_tier_as_it_was(kind, bits, taken):
    model = model_of(kind)
    layout = Layout(model, bits)
    tier, state = RamTier(layout, SETUP), layout.new_state()
    feed(model, state, TOKENS[:BLOCK])
    entries = [CHAIN.blocks[0], CHAIN.checkpoint(BLOCK)]
    tier.keep(state, entries)
    expected = go_on(model, state)
    restored = tier.restore(keys(entries), keys(entries) if taken else (), reserved=2 * BLOCK + 1)
    assert (restored.computed, restored.capacity) == (BLOCK, 3 * BLOCK)
    assert close(go_on(model, restored), expected)
    assert restored.capacity == 3 * BLOCK
    assert tier.held() == () if taken else close(go_on(model, tier.restore(keys(entries))), expected)


def unevaluated(layout, blocks):
    """State of any length, at no cost."""
    state = layout.new_state()
    for layer in state.full_attention:
        layer.fill([], spare=blocks * BLOCK)
    state.resume(blocks * BLOCK)
    return state


def test_a_checkpoint_too_large_for_one_array_is_not_saved():
    layout = Layout(model_of("qwen3_5"))
    state = unevaluated(layout, 1)
    state.caches()[0].cache = [mx.zeros((2**14, 2**14)) for _ in range(2)]
    assert RamTier(layout, SETUP).export(CHAIN.checkpoint(BLOCK), state) is None


@pytest.mark.skipif(not on_cpu(), reason="only the host's memory is asked for in advance")
def test_an_eviction_with_no_room_to_copy_gives_up_the_whole_run(monkeypatch):
    layout = Layout(model_of("llama"))
    tier, require = RamTier(layout, SETUP), malloc.require
    tier.release(unevaluated(layout, 2), CHAIN.blocks)
    monkeypatch.setattr(malloc, "require", lambda _: require(2**62))
    tier.drop(keys(CHAIN.blocks[1:]))
    with pytest.raises(AbsentError):
        tier.restore(keys(CHAIN.blocks[:1]))


def test_an_entry_of_another_shape_is_refused():
    model = model_of("llama")
    state = Layout(model, 8).new_state()
    feed(model, state, TOKENS[:BLOCK])
    packed = RamTier(Layout(model, 8), SETUP).export(CHAIN.blocks[0], state)
    assert not RamTier(Layout(model), SETUP).admit(packed)


def test_state_is_never_held_twice_and_entries_pin_nothing_more():
    layers, blocks, slack = 12, 40, 100_000
    # With one head a slice is contiguous, which tempts MLX to share the buffer.
    layout = Layout(load_model(tiny_model(num_hidden_layers=layers, num_key_value_heads=1), lazy=True)[0])
    chain, tier = Chain(pack(range(blocks * BLOCK))), RamTier(layout, SETUP)
    block = layout.kv_per_token * BLOCK
    # Earlier tests leave garbage, work on the device, and pooled buffers that are a little too large.
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    base = mx.get_active_memory()

    def holds(count):
        mx.synchronize()
        assert abs(mx.get_active_memory() - base - count * block) < slack
        assert mx.get_peak_memory() - base < (blocks + 1) * block * (1 + 1 / layers) + slack
        mx.reset_peak_memory()

    mx.reset_peak_memory()
    state = layout.new_state()
    for tokens, count in ((1, 1), (BLOCK, 1), ((blocks - 1) * BLOCK - 1, blocks - 1), (blocks * BLOCK, blocks)):
        state.reserve(tokens)
        mx.eval(state.arrays())
        assert nbytes(state.arrays()) == count * block
        holds(count)
    state.resume(blocks * BLOCK)
    tier.release(state, chain.blocks)
    holds(blocks)
    state = tier.restore(keys(chain.blocks), take=keys(chain.blocks[1:]))
    holds(blocks + 1)
    tier.release(state, chain.blocks)
    holds(blocks)
    tier.drop(keys(chain.blocks[5:]))
    holds(5)
    tier.drop(keys(chain.blocks))
    holds(0)


def shard(rank, split):
    return Shard.model_construct(rank=rank, ranks=2, split=split)


def spec(folder, adapter=None):
    return ModelSpec(name="m", path=folder, adapter=adapter)


@pytest.mark.parametrize("large", [False, True])
def test_weights_rewritten_in_place_are_another_setup(large, tmp_path, monkeypatch):
    if large:
        monkeypatch.setattr(model_files, "_READ_IN_FULL", 0)
        monkeypatch.setattr(model_files, "_PIECE", 1 << 16)
    layout = Layout(model_of("llama"))
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    weights = folder / "model.safetensors"
    before, status = setup_of(spec(folder), layout, mx.float32), weights.stat()
    assert setup_of(spec(folder), layout, mx.float32) == before
    with weights.open("r+b") as file:
        file.seek(20_001)
        file.write(b"\x01\x02")
    while weights.stat().st_ctime_ns == status.st_ctime_ns or weights.stat().st_mtime_ns != status.st_mtime_ns:
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert setup_of(spec(folder), layout, mx.float32) != before


def test_adapter_precision_and_shard_each_make_another_setup():
    folder, layout = tiny_model(), Layout(model_of("llama"))
    setups = [
        setup_of(spec(folder), layout, mx.float32),
        setup_of(spec(folder, tiny_adapter(folder)), layout, mx.float32),
        setup_of(spec(folder, tiny_adapter(folder, seed=1)), layout, mx.float32),
        setup_of(spec(folder), Layout(model_of("llama"), 8), mx.float32),
        setup_of(spec(folder), Layout(model_of("bfloat16")), mx.float32),
        setup_of(spec(folder), layout, mx.bfloat16),
        setup_of(spec(folder), layout, mx.float32, shard(0, "tensor")),
        setup_of(spec(folder), layout, mx.float32, shard(1, "tensor")),
        setup_of(spec(folder), layout, mx.float32, shard(1, "pipeline")),
    ]
    assert len(set(setups)) == len(setups)
