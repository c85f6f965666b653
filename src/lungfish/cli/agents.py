"""What each coding agent must be told to use this server. All of it goes in variables and arguments, none in files."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

KEY_VARIABLE = "LUNGFISH_API_KEY"
_PROVIDER = "lungfish"
_LONGEST_REPLY = 32_000
# In a context too small for its own instructions and a summary, opencode would compact for ever.
_OPENCODE_FLOOR = 12_000


class Secret(Enum):
    """Stands for the key, so that the variables can be printed."""

    KEY = KEY_VARIABLE


Variables = Mapping[str, str | Secret | None]  # None removes one.


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    context: int
    keyed: bool
    sees: bool
    small: "Target | None" = None  # The model for background work, if that is another.

    @property
    def reply_room(self) -> int:
        """Agents keep this much of the context free. Their own defaults would take all of a small one."""
        return max(1, min(_LONGEST_REPLY, self.context // 4))


@dataclass(frozen=True)
class Invocation:
    variables: Variables
    arguments: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Agent:
    title: str
    package: str  # On npm.
    least_context: int  # Below this, its own instructions leave it little room to work.
    invocation: Callable[[Target], Invocation]


def _claude(target: Target) -> Invocation:
    """It has no setting for a model that does not see. It sends every image, and the server makes each a note."""
    roles = ["MODEL", *(f"DEFAULT_{size}_MODEL" for size in ("FABLE", "OPUS", "SONNET"))]
    small_roles = ("DEFAULT_HAIKU_MODEL", "SMALL_FAST_MODEL")
    clouds = ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "GATEWAY")
    return Invocation(
        {
            "ANTHROPIC_BASE_URL": target.url,
            # With no token it would ask for a login, or send the one that it has.
            "ANTHROPIC_AUTH_TOKEN": Secret.KEY if target.keyed else "none",
            **{f"ANTHROPIC_{role}": target.model for role in roles},
            **{f"ANTHROPIC_{role}": (target.small or target).model for role in small_roles},
            "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_room),
            # Or else a provider in its settings.json would win over these variables.
            "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "ANTHROPIC_API_KEY": None,
            **{f"CLAUDE_CODE_USE_{cloud}": None for cloud in clouds},
        }
    )


def _codex(target: Target) -> Invocation:
    provider = {"name": "Lungfish", "base_url": f"{target.url}/v1", "wire_api": "responses"}
    # So that an overflow is reported in the form that Codex compacts on.
    provider["http_headers.lungfish-client"] = "codex"
    if target.keyed:
        provider["env_key"] = KEY_VARIABLE
    settings = {
        "model_provider": _PROVIDER,
        **{f"model_providers.{_PROVIDER}.{name}": value for name, value in provider.items()},
        "model": target.model,
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.reply_room,
        "web_search": "disabled",
    }
    if target.small:
        settings["memories.extract_model"] = target.small.model
    if not target.sees:
        # Only a catalogue file could stop it from sending a pasted image too, and that replaces its instructions.
        settings["features.view_image"] = False
    # A value is read as TOML, which writes these values as JSON does.
    pairs = (("-c", f"{name}={json.dumps(value, ensure_ascii=False)}") for name, value in settings.items())
    return Invocation({KEY_VARIABLE: Secret.KEY} if target.keyed else {}, [word for pair in pairs for word in pair])


def _opencode_model(target: Target) -> dict[str, object]:
    limit = {"context": target.context, "output": target.reply_room}
    # Unless "image" is listed, opencode replaces each one with an error for the model to read.
    modalities = {"input": ["text", "image"] if target.sees else ["text"], "output": ["text"]}
    return {"limit": limit, "reasoning": True, "tool_call": True, "attachment": target.sees, "modalities": modalities}


def _opencode(target: Target) -> Invocation:
    small = target.small or target
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Lungfish",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": f"{target.url}/v1"},
        "models": {each.model: _opencode_model(each) for each in (target, small)},
    }
    config: dict[str, object] = {"provider": {_PROVIDER: provider}, "enabled_providers": [_PROVIDER]}
    config |= {"model": f"{_PROVIDER}/{target.model}", "small_model": f"{_PROVIDER}/{small.model}"}
    if target.context < _OPENCODE_FLOOR:
        config["compaction"] = {"auto": False}
    # opencode fills in {env:...} and {file:...} wherever they stand, before it reads the JSON.
    text = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(config))
    return Invocation({"OPENCODE_CONFIG_CONTENT": text, **({KEY_VARIABLE: Secret.KEY} if target.keyed else {})})


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", 48_000, _claude),
    "codex": Agent("Codex", "@openai/codex", 24_000, _codex),
    "opencode": Agent("opencode", "opencode-ai", 24_000, _opencode),
}
