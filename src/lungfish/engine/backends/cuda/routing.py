"""The GPU chooses experts and groups the tokens by them, so a step's launches do not depend on the choices."""

from dataclasses import dataclass

from lungfish.engine.architecture.feed_forward import Router
from lungfish.engine.backends.cuda.launches import THREADS, WARP, Activations, Launch, Place, ceil_div, padded_tokens
from lungfish.engine.backends.cuda.listing import Listing
from lungfish.engine.errors import UnsupportedError

MOST_EXPERTS, MOST_CHOSEN = 1024, 32  # A warp holds a token's scores in registers, and a lane keeps each choice.
FEW_TILE, LONG_TILE = 8, 64  # The choices in a block of project.cu, and of experts.cu.


@dataclass(frozen=True)
class Routes:
    """What route.cu has listed."""

    router: Router
    lists: tuple[Place, Place, Place]  # Its counts, tiles and members.
    weights: Place
    most_tiles: int


def route(step: Listing, scores: Activations, router: Router) -> Routes:
    count, chosen, tokens = router.count, router.chosen, step.shape.tokens
    if count > MOST_EXPERTS or chosen > MOST_CHOSEN:
        raise UnsupportedError(f"choosing {chosen} of {count} experts has no kernel")
    tile = FEW_TILE if step.shape.few else LONG_TILE

    def most_tiles(tokens: int) -> int:
        return min(tokens * chosen, count + tokens * chosen // tile)

    tiles = Place(step.arena.take(8 * most_tiles(padded_tokens(tokens))))
    lists, weights = (step.table.counts, tiles, step.per_token(4 * count)), step.per_token(4 * chosen)
    rules = {"RENORMALISES": router.renormalises, "CORRECTED": router.correction is not None}
    kernel = step.compiler.kernel("route", EXPERTS=count, CHOSEN=chosen, **rules)
    pointers = scores.place, step.constant(router.correction), step.constant(router.gains), *lists, weights
    step.note(Launch(kernel, pointers, (tokens, scores.stride, tile), (tokens, 1, 1), WARP))
    return Routes(router, lists, weights, most_tiles(tokens))


def combine(
    step: Listing,
    results: Activations,
    routes: Routes,
    shared: tuple[Activations, Activations] | None,
    onto: Activations | None,
) -> Activations:
    out, router = onto or step.activations(results.width), routes.router
    sizes = {"EXPERTS": router.count, "CHOSEN": router.chosen}
    kernel = step.compiler.kernel("combine", **sizes, SHARED=bool(shared), RESIDUAL=bool(onto))
    places = [it.place for it in shared] if shared else [None, None]
    pointers = results.place, routes.weights, *places, step.table.counts, out.place
    blocks = step.shape.tokens, ceil_div(out.width, 8 * THREADS), 1
    step.note(Launch(kernel, pointers, [out.width, shared[1].stride if shared else 0], blocks, THREADS))
    return out
