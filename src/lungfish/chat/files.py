"""A model folder's JSON files, and what they say about sampling and stopping."""

import json
from pathlib import Path

from lungfish.errors import StartupError
from lungfish.message import Json
from lungfish.model_files import text_config
from lungfish.settings import SamplingWishes

_THINKING_SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
_HUGE = 2**31 - 1
_RANGES = {
    "temperature": (0, _HUGE),
    "top_p": (1e-9, 1),
    "top_k": (0, _HUGE),
    "min_p": (0, 1),
    "repetition_penalty": (1e-9, _HUGE),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


def damaged(what: Path | str, error: BaseException) -> StartupError:
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return StartupError(f"Cannot read {what}: {cause.rstrip('.')}. Download or convert the model again.")


def read_object(path: Path) -> Json:
    """A file that is missing counts as empty."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise damaged(path, error) from None
    if not isinstance(content, dict):
        raise damaged(path, ValueError("it is not a JSON object"))
    return content


def special_tokens(folder: Path) -> dict[str, str]:
    """Such as `bos_token`, by name."""
    config = read_object(folder / "special_tokens_map.json") | read_object(folder / "tokenizer_config.json")
    named = {name: it.get("content") if isinstance(it, dict) else it for name, it in config.items()}
    return {name: text for name, text in named.items() if name.endswith("_token") and isinstance(text, str)}


class ModelDefaults:
    def __init__(self, folder: Path, thinks: bool) -> None:
        config, generation = read_object(folder / "config.json"), read_object(folder / "generation_config.json")
        text = text_config(config)
        self.vocabulary_size: int | None = text.get("vocab_size") or config.get("vocab_size")
        self.stop_tokens = frozenset(
            token for it in (config, text, generation) for token in _ids(it.get("eos_token_id"))
        )
        self.sampling = _sampling(generation, thinks)


def _ids(value: object) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int) and token >= 0]


def _sampling(generation: Json, thinks: bool) -> SamplingWishes:
    """Values that make no sense, such as a `top_k` of -1, stand for none."""
    values = {
        name: int(value) if name == "top_k" else value
        for name, (least, most) in _RANGES.items()
        if isinstance(value := generation.get(name), int | float) and least <= value <= most
    }
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    if thinks and values.keys().isdisjoint(_THINKING_SAMPLING):
        values |= _THINKING_SAMPLING
    return SamplingWishes.model_validate(values)
