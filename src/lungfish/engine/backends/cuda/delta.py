"""A gated delta layer, on each sequence's own state."""

from lungfish.engine.architecture.layers import GatedDelta
from lungfish.engine.backends.cuda.launches import Activations, Launch, Step, ceil_div, padded_tokens
from lungfish.engine.errors import UnsupportedError

HEAD_SIZES = (32, 64, 128)
SPAN = 8  # Tokens that one warp convolves.
ROWS, THREADS = 32, 128  # Of a block, as in recur.cu.


def gated_delta(step: Step, projected: Activations, delta: GatedDelta, layer: int) -> Activations:
    size, heads, shape, constants = delta.key_size, delta.value_heads, step.shape, step.constants
    if size not in HEAD_SIZES or delta.value_size != size or not 1 < delta.taps <= SPAN:
        raise UnsupportedError(f"gated delta with heads of {size} by {delta.value_size} has no kernel")
    sizes = {"KEY_HEADS": delta.key_heads, "VALUE_HEADS": heads, "SIZE": size}
    mixed = step.take(4 * padded_tokens(shape.tokens) * (delta.qkv.rows + 4 * heads))
    read = step.take(4 * padded_tokens(shape.tokens) * heads * size)
    out = step.activations(heads * size)
    table = step.rows, step.states_in(layer)
    step.work += [
        Launch(
            step.compiler.kernel("convolve", **sizes, TAPS=delta.taps, SPAN=SPAN),
            [projected.place, *map(constants.of, (delta.convolution, delta.log_rates, delta.step_bias)), *table, mixed],
            [projected.stride],
            (2 * delta.key_heads + heads, ceil_div(shape.longest, SPAN), shape.rows),
            32,
        ),
        Launch(
            step.compiler.kernel("recur", **sizes),
            [mixed, *table, read],
            [],
            (size // ROWS, heads, shape.rows),
            THREADS,
        ),
        Launch(
            step.compiler.kernel("gate", **sizes, EPSILON=delta.norm.epsilon),
            [read, projected.place, constants.of(delta.norm.weight), out.place],
            [projected.stride],
            (shape.tokens, heads, 1),
            32,
        ),
    ]
    return out
