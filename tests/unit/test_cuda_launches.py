from hypothesis import given, settings
from hypothesis import strategies as st

from lungfish.engine.backends.cuda.attention import MAX_PARTIALS, most_parts
from lungfish.engine.backends.cuda.launches import padded_tokens


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 32), st.integers(1, 2048), st.sampled_from([240, 360]))
def test_every_sequence_has_a_part_and_partial_results_fit(sequences, blocks_per_part, busy):
    parts = most_parts(sequences, blocks_per_part, busy)
    assert parts == sequences or (parts > sequences and parts * blocks_per_part <= MAX_PARTIALS)


def test_a_long_sequence_among_short_ones_can_be_spread_over_the_gpu():
    assert most_parts(4, 8, 360) > 33


def test_chunks_come_in_few_sizes_and_waste_little():
    sizes = {tokens: padded_tokens(tokens) for tokens in range(65, 4097)}
    assert len(set(sizes.values())) < 20
    assert all(tokens <= size <= max(tokens + 63, 1.25 * tokens) for tokens, size in sizes.items())
