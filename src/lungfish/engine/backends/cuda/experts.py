"""A layer of experts. The GPU routes and groups the tokens itself, so the launches do not depend on the choices."""

from dataclasses import replace

from lungfish.engine.architecture.layers import Experts, Linear
from lungfish.engine.backends.cuda.launches import Activations, Launch, Step, ceil_div, padded_tokens
from lungfish.engine.backends.cuda.projection import Routes, pointers_of, product_macros, project_launch
from lungfish.engine.errors import UnsupportedError

MOST_EXPERTS, MOST_CHOSEN = 1024, 32  # A warp holds a token's scores in registers, and a lane keeps each choice.
FEW_TILE, LONG_TILE = 8, 64  # The choices in a block of project.cu, and of experts.cu.
THREADS = 128  # Of experts.cu, where each stands for a row of weights, and of combine.cu.


def add_experts(step: Step, x: Activations, experts: Experts, scores: Activations, shared: Activations | None) -> None:
    stack, count, chosen, tokens = experts.stack, experts.router.rows, experts.chosen, step.shape.tokens
    if count > MOST_EXPERTS or chosen > MOST_CHOSEN:
        raise UnsupportedError(f"choosing {chosen} of {count} experts has no kernel")
    if any(linear.bias is not None for linear in (stack.gate, stack.up, stack.down)):
        raise UnsupportedError("experts with a bias have no kernel")
    tile, padded = FEW_TILE if step.shape.few else LONG_TILE, padded_tokens(tokens)
    sizes = {"EXPERTS": count, "CHOSEN": chosen}

    def most_tiles(tokens: int) -> int:
        return min(tokens * chosen, count + tokens * chosen // tile)

    lists = step.counts, step.take(8 * most_tiles(padded)), step.take(4 * count * padded)
    weights = step.take(4 * padded * chosen)
    route = step.compiler.kernel("route", **sizes, RENORMALISES=experts.renormalises)
    step.work.append(Launch(route, [scores.place, *lists, weights], [tokens, scores.stride, tile], (tokens, 1, 1), 32))
    inner = _project(step, x, [stack.gate, stack.up], Routes(lists, most_tiles(tokens), chosen), chosen)
    results = _project(step, inner, [stack.down], Routes(lists, most_tiles(tokens), 1), chosen)
    pointers = [results.place, weights, shared.place if shared else None, scores.place, step.counts, step.stream.place]
    combine = step.compiler.kernel("combine", **sizes, SHARED=bool(shared))
    blocks = tokens, ceil_div(step.width, 8 * THREADS), 1
    step.work.append(Launch(combine, pointers, [step.width, scores.stride], blocks, THREADS))


def _project(step: Step, x: Activations, stacks: list[Linear], routes: Routes, chosen: int) -> Activations:
    """A row for each choice. Two stacks are a gate and its up projection."""
    first, gated = stacks[0], len(stacks) == 2
    out = replace(step.activations(chosen * first.rows), stride=first.rows)
    if step.shape.few:
        placed, tokens = [(stack, 0) for stack in stacks], step.shape.tokens
        step.work.append(
            project_launch(step.compiler, x.place, placed, out.place, out.stride, tokens, gated=gated, routes=routes)
        )
        return out
    kernel = step.compiler.kernel(
        "experts", **product_macros(first, stacks[-1], gated), ROUTED=routes.choices_per_input
    )
    pointers = [x.place, *pointers_of(first), *pointers_of(stacks[-1]), *routes.pointers, out.place]
    blocks = ceil_div(len(stacks) * first.rows, THREADS), routes.most_tiles, 1
    step.work.append(Launch(kernel, pointers, [step.shape.tokens, first.rows], blocks, THREADS))
    return out
