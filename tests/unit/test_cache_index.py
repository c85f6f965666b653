"""The index against a simple model: a set of token prefixes."""

from hypothesis import given
from hypothesis import strategies as st

from lungfish.cache.chain import Chain
from lungfish.cache.index import SYSTEM_TOKENS, Tier, end_of, match
from lungfish.messages.entry import BLOCK
from lungfish.tokens import pack

HALF = BLOCK // 2

# Runs of two symbols, so that prompts often share a prefix and part inside a block.
prompts = st.lists(st.sampled_from([0, 0, 1]), min_size=1, max_size=8).map(
    lambda runs: tuple(symbol for symbol in runs for _ in range(HALF))
)
operations = st.one_of(
    st.tuples(st.just("insert"), st.integers(0, 1), prompts, st.booleans()),
    st.tuples(st.just("evict"), st.integers(0, 1), st.integers(0, 20)),
    st.tuples(st.just("crash"), st.integers(0, 1)),
)


def expected_end(held, prompt, anywhere):
    def blocks_reach(end):
        return all(("block", prompt[:stop]) in held for stop in range(BLOCK, end + 1, BLOCK))

    def usable(end):
        return blocks_reach(end) and (("checkpoint", prompt[:end]) in held or (anywhere and end % BLOCK == 0))

    return max((end for end in range(HALF, len(prompt), HALF) if usable(end)), default=0)


@given(st.lists(st.tuples(operations, prompts), max_size=30), st.booleans())
def test_a_match_is_the_longest_usable_prefix_after_any_inserts_evictions_and_crashes(script, anywhere):
    tiers = [Tier(lambda entry: entry.end - entry.start + 1) for _ in range(2)]
    models = [{}, {}]
    for (operation, which, *arguments), probe in script:
        tier, model = tiers[which], models[which]
        if operation == "insert":
            prompt, system = arguments
            chain = Chain(pack(prompt), len(prompt) * system)
            for entry in [*chain.blocks, chain.checkpoint(len(prompt))]:
                tier.add(entry)
                model[entry.key] = (entry.kind, prompt[: entry.end])
        elif operation == "evict" and model:
            key = sorted(model)[arguments[0] % len(model)]
            tier.remove(key)
            del model[key]
        elif operation == "crash":
            tiers[which], models[which] = Tier(lambda entry: entry.end - entry.start + 1), {}

        held = {*models[0].values(), *models[1].values()}
        found = match(Chain(pack(probe)), tiers, anywhere)
        assert end_of(found) == expected_end(held, probe, anywhere)
        assert [entry.start for entry in found] == [0, *(entry.end for entry in found)][: len(found)]
        assert all((entry.kind, probe[: entry.end]) in held for entry in found)
        for tier, model in zip(tiers, models, strict=True):
            assert {entry.key for entry in tier} == set(model)
            assert tier.bytes == sum(entry.end - entry.start + 1 for entry in tier)


def test_a_touched_chain_is_evicted_last_and_from_its_end():
    old, new = Chain(pack([1] * 2 * BLOCK)), Chain(pack([2] * 2 * BLOCK))
    tier = Tier()
    for entry in (*new.blocks, *old.blocks):
        tier.add(entry)
    tier.touch(new.blocks)
    assert list(tier)[2:] == new.blocks[::-1]


def test_only_the_newest_system_prompts_outlast_conversations():
    tier = Tier()
    systems = [Chain(pack([n] * BLOCK), BLOCK).blocks[0] for n in range(SYSTEM_TOKENS // BLOCK + 1)]
    [conversation] = Chain(pack([9999] * BLOCK)).blocks
    for entry in (*systems, conversation):
        tier.add(entry)
    assert list(tier)[:3] == [systems[0], conversation, systems[1]]
