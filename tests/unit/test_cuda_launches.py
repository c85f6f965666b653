from hypothesis import given, settings
from hypothesis import strategies as st

from lungfish.engine.backends.cuda.launches import MAX_PARTIALS, TILE, most_parts, padded_tokens, split_keys


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300_000), min_size=1, max_size=32), st.integers(1, 2048))
def test_parts_cover_every_key_and_their_partial_results_fit(lengths, blocks_per_part):
    split = split_keys(lengths, blocks_per_part)
    stops = [*split.first_parts[1:], split.parts]
    for length, first, stop in zip(lengths, split.first_parts, stops, strict=True):
        assert (stop - first - 1) * split.span < length <= (stop - first) * split.span
    assert split.span % TILE == 0
    launched = most_parts(len(lengths), blocks_per_part)
    assert split.parts <= launched
    assert split.parts == len(lengths) or launched * blocks_per_part <= MAX_PARTIALS


def test_a_long_sequence_among_short_ones_is_spread_over_the_gpu():
    assert split_keys([32_000, 100, 100, 100], 8).first_parts[1] > 30


def test_chunks_come_in_few_sizes_and_waste_little():
    sizes = {tokens: padded_tokens(tokens) for tokens in range(65, 4097)}
    assert len(set(sizes.values())) < 20
    assert all(tokens <= size <= max(tokens + 63, 1.25 * tokens) for tokens, size in sizes.items())
