"""What a model's own files say about sampling and stopping."""

from collections.abc import Iterable
from pathlib import Path

from lungfish.chat.files import read_object
from lungfish.chat.template import Json
from lungfish.messages.job import Sampling
from lungfish.settings import SamplingWishes

THINKING_DEFAULTS = SamplingWishes(temperature=0.6, top_p=0.95, top_k=20)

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


class Defaults:
    def __init__(self, folder: Path) -> None:
        config, generation = read_object(folder / "config.json"), read_object(folder / "generation_config.json")
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
        self.vocabulary_size: int | None = text.get("vocab_size") or config.get("vocab_size")
        self.stop_tokens = {
            token for source in (config, text, generation) for token in _ids(source.get("eos_token_id"))
        }
        self._own = _sampling(generation)

    def sampling(self, thinks: bool) -> SamplingWishes:
        own = self._own
        if thinks and (own.temperature, own.top_p, own.top_k) == (None, None, None):
            return own.model_copy(update=THINKING_DEFAULTS.model_dump(exclude_none=True))
        return own


def settle(wishes: Iterable[SamplingWishes], seed: int, logprobs: int | None) -> Sampling:
    """The first source that sets a value wins."""
    settled: Json = {}
    for source in wishes:
        settled = source.model_dump(exclude_none=True) | settled
    return Sampling(seed=seed, logprobs=logprobs, **settled)


def _ids(value: object) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int) and token >= 0]


def _sampling(generation: Json) -> SamplingWishes:
    """Values that make no sense, such as a `top_k` of -1, stand for none."""
    values = {
        name: int(value) if name == "top_k" else value
        for name, (least, most) in _RANGES.items()
        if isinstance(value := generation.get(name), int | float) and least <= value <= most
    }
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    return SamplingWishes.model_validate(values)
