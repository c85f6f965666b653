"""How much memory runners may use: a limit that never moves, and what the system can give right now."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from lungfish import macos
from lungfish.device import device_kind, gpu_memory
from lungfish.errors import StartupError, TooEarlyError
from lungfish.memory.pool import Pool, gpu_pool, host_pools, mac_pool
from lungfish.memory.working_set import working_set
from lungfish.sizes import format_size

_MIB = 2**20
_GIB = 2**30
_ASSURED_FLOORS: dict[macos.Pressure, int] = {"normal": 2, "warning": 1, "critical": 0}


@dataclass(frozen=True)
class Ceiling:
    limit: int  # The most that all runners on the device may ever hold.
    source: str  # What sets the limit, in words.
    spare: int  # What the device can give now. Negative when other programs have left less than the floor.
    assured: int = 0  # Room beside loaded weights that the system will make, however little is spare.

    def now(self, resident: int = 0) -> int:
        """The ceiling at this moment, for runners that hold `resident` already."""
        return max(0, min(self.limit, resident + self.spare))

    def summary(self) -> str:
        return f"{self.source} allows {format_size(self.limit)}, and {format_size(self.now())} of it is free"

    def advice(self, smaller: str) -> str:
        """What to do about a model that is over the limit."""
        step = "Raise --memory-budget, or choose" if self.source == "--memory-budget" else "Choose"
        return f"{step} {smaller}"


class Claim(NamedTuple):
    """A runner's weights, which it is about to load unless they are `granted`."""

    weights: int
    granted: bool = False


def floor(total: int) -> int:
    """What is left free for everything else."""
    return min(total // 10, 5 * _GIB)


def buffer_pool(device: str, limit: int) -> int:
    """The free buffers that MLX may keep between steps. Allocating costs far more on a GPU than on a CPU."""
    return min(limit // 128, 8 * _MIB) if device == "cpu" else min(limit // 256, 512 * _MIB)


def interpreter_growth(device: str) -> int:
    """Room for what Python and its libraries take on once requests arrive. It counts only on CPU."""
    return 12 * _MIB if device == "cpu" else 0


def ceiling_of(pools: list[Pool], budget: int | None, gpu_limit: int | None = None) -> Ceiling:
    """Memory comes out of all `pools` at once. What other programs hold for the moment moves only `spare`."""
    limits = [(pool.total - floor(pool.total), pool.name) for pool in pools]
    if gpu_limit is not None:
        limits.append((gpu_limit, "the GPU's working set"))
    if budget is not None:
        limits.append((budget, "--memory-budget"))
    return Ceiling(*min(limits), spare=min(pool.available - floor(pool.total) for pool in pools))


def mac_ceiling(
    memory: macos.MacMemory, budget: int | None, gpu_limit: int, resident: int = 0, claim: Claim | None = None
) -> Ceiling:
    """macOS makes room by paging idle programs out, which no figure foretells. So its pressure level decides.

    At normal pressure a claim is met, with room for requests. Once granted, it keeps half of that under a warning.
    """
    ceiling = ceiling_of([mac_pool(memory, resident)], budget, gpu_limit)
    spare, assured = ceiling.spare, _ASSURED_FLOORS[memory.pressure] * floor(memory.total)
    if claim and assured and (claim.granted or memory.pressure == "normal"):
        spare = max(spare, claim.weights + assured - resident)
    return replace(ceiling, spare=spare, assured=assured)


def require_room(model: str, weights: int, resident: int, ceiling: Ceiling) -> None:
    """Refuses weights that cannot fit beside the `resident` bytes of a runner that has yet to load them."""
    if resident + weights <= ceiling.now(resident):
        return
    needs = f"The weights of {model} need {format_size(weights)}"
    if resident:
        needs += f" beside the runner's own {format_size(resident)}"
    if resident + weights > ceiling.limit:
        advice = ceiling.advice("a smaller or quantised --model")
        raise StartupError(f"{needs}, and {ceiling.source} allows {format_size(ceiling.limit)}. {advice}.")
    raise TooEarlyError(
        f"{needs}, and only {format_size(max(0, ceiling.spare))} of memory is free to use. "
        "Close other programs, or choose a smaller or quantised --model."
    )


def machine_ceiling(budget: int | None = None, home: Path | None = None) -> Ceiling:
    """The ceiling that a runner would find on this machine, without the seconds that importing MLX takes."""
    kind = device_kind()
    if kind == "cuda" and (memory := gpu_memory()):
        return ceiling_of([gpu_pool(*memory)], budget)
    if kind == "metal":
        mac = macos.read_memory()
        return mac_ceiling(mac, budget, working_set(mac.total, home))
    return ceiling_of(host_pools(), budget)
