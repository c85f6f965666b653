"""What a model can ever do within a budget: how long a sequence, and how many at once."""

from bisect import bisect_right
from collections.abc import Callable

from lungfish.errors import StartupError
from lungfish.memory.chunks import MIN_CHUNK
from lungfish.messages.footprint import Capacity, Footprint
from lungfish.messages.refusal import OverBudget, TooLong
from lungfish.settings import ModelSpec, Settings
from lungfish.sizes import format_size

MODEST_REPLY = 256  # Tokens reserved for a reply at first. Agents ask for 32,000 and use 200.
STANDARD_RUNNING = 32
SHORT_REQUEST = MIN_CHUNK + MODEST_REPLY


def step_peak(footprint: Footprint, sequences: int, longest: int, chunk_peak: int = 0) -> int:
    """The transient peak of a step, which decodes and then prefills. There is always room for the smallest chunk."""
    # A step that checks drafts is as wide as the smallest chunk, and expands a layer's keys and values only once.
    counted_twice = longest * min(footprint.scratch_per_context, footprint.layer_per_context)
    least = footprint.prefill(MIN_CHUNK, longest) - counted_twice + footprint.decode(sequences, longest)
    return max(least, chunk_peak - footprint.pool)


def least_scoring(footprint: Footprint) -> int:
    """What a step needs beside its peak while any prompt is scored: the logits of the smallest chunk."""
    return footprint.scoring(MIN_CHUNK)


def working_memory(footprint: Footprint, tokens: int, sequences: int = 1, checkpoints: bool = False) -> int:
    """The least that sequences of that length can run in, beside the weights."""
    each = footprint.state(tokens) + (footprint.snapshot_at(tokens) if checkpoints else 0)
    each += footprint.inputs.alone(tokens) if footprint.inputs else 0
    return sequences * each + step_peak(footprint, sequences, tokens)


def longest_context(footprint: Footprint, budget: int, limit: int, checkpoints: bool = False) -> int:
    """The most tokens, up to `limit`, that one sequence can reach."""
    room = budget - footprint.weights
    return _most(limit, room, lambda tokens: working_memory(footprint, tokens, checkpoints=checkpoints))


def refusal_for(capacity: Capacity, prompt_tokens: int, besides: int = 0) -> TooLong | OverBudget | None:
    """Why a prompt can never run, if so. It assumes no cache hit, since the entries may be gone by then."""
    if prompt_tokens >= capacity.context:
        return TooLong(tokens=prompt_tokens, context=capacity.context)
    estimated = besides + working_memory(capacity.footprint, min(prompt_tokens + MODEST_REPLY, capacity.context))
    available = capacity.budget - capacity.footprint.weights
    if estimated > available:
        return OverBudget(estimated=estimated, available=available, limit=capacity.budget)
    return None


def plan_capacity(
    footprint: Footprint,
    budget: int,
    context_limit: int,
    spec: ModelSpec,
    settings: Settings,
    keeps_checkpoints: bool,
    positions: int | None = None,
) -> tuple[Capacity, list[str]]:
    """Settles the context and the number of running requests, with a warning for each setting that memory cannot meet.

    No context passes `positions`, where a model has only so many.
    """
    warnings = []
    if positions and spec.context and spec.context > positions:
        warnings.append(f"--context is clamped from {spec.context} to {positions}: the model has no more positions.")
        spec = spec.model_copy(update={"context": positions})
    room = budget - footprint.weights
    short = min(SHORT_REQUEST, spec.context or context_limit)
    asked = settings.max_running_requests
    running = _most(
        asked or STANDARD_RUNNING, room, lambda count: working_memory(footprint, short, count, keeps_checkpoints)
    )
    if not running:
        raise _nothing_runs(footprint, budget, short, spec, keeps_checkpoints, settings.replicas)

    held = longest_context(footprint, budget, spec.context or context_limit, keeps_checkpoints)
    context = spec.context or held
    leaves = f"the budget of {format_size(budget)} leaves {format_size(room)} beside the weights"
    if asked and running < asked:
        warnings.append(f"--max-running-requests is clamped from {asked} to {running}: {leaves}.")
    if held < context:
        warnings.append(
            f"--context is {context}, but {leaves}, which holds {held} tokens. Longer prompts will be refused."
        )
    if not spec.context and held < context_limit:
        warnings.append(f"The context is {held} tokens, not the model's {context_limit}: {leaves}.")
    if context > context_limit:
        warnings.append(f"--context is {context}, past the model's {context_limit}. Replies may degrade beyond that.")
    return Capacity(context=context, max_running=running, budget=budget, footprint=footprint), warnings


def _most(limit: int, room: int, cost: Callable[[int], int]) -> int:
    """The largest count, up to `limit`, whose cost fits the room."""
    return bisect_right(range(1, limit + 1), room, key=cost)


def _nothing_runs(
    footprint: Footprint, budget: int, tokens: int, spec: ModelSpec, checkpoints: bool, replicas: int
) -> StartupError:
    needed = working_memory(footprint, tokens, checkpoints=checkpoints)
    steps = ["Raise --memory-budget", "close other programs"]
    if replicas > 1:
        steps.append("lower --replicas")
    if footprint.kv_per_token and spec.kv_bits > 4:
        steps.append(f"use --kv-bits {spec.kv_bits // 2}")
    if checkpoints and footprint.snapshot_at(tokens):
        steps.append("keep no checkpoints with --prompt-cache 0 --disk-cache 0")
    return StartupError(
        f"Memory backs no running request of {spec.name}, whatever --max-running-requests is: the loaded model takes "
        f"{format_size(footprint.weights)}, a short request {format_size(needed)} more, and the budget is "
        f"{format_size(budget)}. {', '.join(steps)}, or choose a smaller --model."
    )
