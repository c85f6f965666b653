"""A server's settings, resolved from flags, variables, `models.toml` and defaults."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from lungfish.message import Message

Effort = Literal["low", "medium", "high", "xhigh", "max"]
Task = Literal["chat", "embedding", "reranking"]  # Models of the last two are pooling models.
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class SamplingWishes(Message):
    """Sampling settings from one source: a request, `models.toml` or the model. None leaves it to the next."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None


class ThinkingSettings(Message):
    budgets: dict[Effort, int] = {}  # In tokens. Efforts left out keep their standard budget.
    follow_up_share: float = 0.5  # Of the effort's budget, for a turn that continues a tool loop.
    template_arguments: dict[str, Any] = {}
    effort_variable: str | None = None
    effort_values: dict[Effort, str] = {}


class DraftSpec(Message):
    """What drafts a model's tokens: a smaller model, or an MTP head, which may lie in the model's own folder."""

    name: str
    path: Path
    required: bool = True  # The user named it. Otherwise it yields to anything that it would hinder.


class ModelSpec(Message):
    """A model whose weights are on this machine."""

    name: str
    path: Path
    task: Task = "chat"
    adapter: Path | None = None
    draft: DraftSpec | None = None
    kv_bits: Literal[4, 8, 16] = 16
    context: int | None = None
    sampling: SamplingWishes = SamplingWishes()
    thinking: ThinkingSettings = ThinkingSettings()
    aliases: tuple[str, ...] = ()
    trust_remote_code: bool = False
    stamp: str | None = None  # Of the files, once loaded. A worker has the server's, so that both use one prompt cache.


class Settings(Message):
    model: ModelSpec  # The default model.
    home: Path
    host: str = "127.0.0.1"
    port: int = 8686
    api_key: str | None = Field(default=None, repr=False)
    max_running_requests: int | None = None  # None: the standard number, clamped to memory without a warning.
    max_queued_requests: int = 256
    memory_budget: int | None = None
    reserve: int = 0
    wire: bool | None = None  # None: only if the user has raised the system's wired limit.
    prompt_cache: int | None = None  # None: whatever is free.
    disk_cache: int = 20 * 10**9
    replicas: int = 1
    shards: int = 1
    split: Literal["tensor", "pipeline"] | None = None  # None: tensor, where the model allows it.
    workers: tuple[str, ...] = ()  # Each is HOST:PORT.
    secret_file: Path | None = None
    rdma: tuple[str, ...] = ()
    speculation: bool = True
    kernels: bool = True  # Whether Lungfish's own are used, on a device that has any.
    idle_timeout: float | None = None  # Seconds after which an idle model's runners are stopped.
    heartbeat: float = 1.0
    drain_timeout: float = 10.0
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["console", "json"] = "console"

    @property
    def caching(self) -> bool:
        """Whether either tier of the prompt cache is on."""
        return self.prompt_cache != 0 or self.disk_cache != 0
