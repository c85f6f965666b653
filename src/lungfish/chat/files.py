"""A model folder's small files and its tokenizer, read without transformers wherever that is possible."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from lungfish.errors import StartupError
from lungfish.settings import ModelSpec

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def damaged(what: Path | str, error: BaseException) -> StartupError:
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return StartupError(f"Cannot read {what}: {cause.rstrip('.')}. Download or convert the model again.")


def read_object(path: Path) -> dict[str, Any]:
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


def load_tokenizer(spec: ModelSpec) -> Tokenizer:
    config = read_object(spec.path / "tokenizer_config.json")
    file = spec.path / "tokenizer.json"
    try:
        if file.exists() and not (spec.trust_remote_code and "auto_map" in config):
            tokenizer = Tokenizer.from_file(str(file))
            _add_configured_tokens(tokenizer, config)
            _split_as_mlx_lm_does(tokenizer, config)
        else:
            tokenizer = _through_transformers(spec, config)
    except StartupError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise damaged(f"the tokenizer in {spec.path}", error) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _add_configured_tokens(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for _, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            tokenizer.add_tokens([AddedToken(token["content"], **flags)])


def _split_as_mlx_lm_does(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """Under this class transformers drops the file's rule for digits (SmolLM2 has one)."""
    steps = tokenizer.pre_tokenizer
    as_gpt2 = str(config.get("tokenizer_class")).startswith("GPT2Tokenizer")
    if as_gpt2 and isinstance(steps, pre_tokenizers.Sequence) and isinstance(steps[0], pre_tokenizers.Digits):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))


def _through_transformers(spec: ModelSpec, config: dict[str, Any]) -> Tokenizer:
    if "auto_map" in config and not spec.trust_remote_code:
        raise StartupError(
            f"The tokenizer of {spec.name} is code that comes with the model. "
            "If you trust its authors, restart with --trust-remote-code."
        )
    # Given none of these, transformers builds an empty tokenizer without complaint.
    if not any(any(spec.path.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")):
        raise StartupError(f"There is no tokenizer.json in {spec.path}. Download or convert the model again.")

    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(spec.path, trust_remote_code=spec.trust_remote_code, local_files_only=True)
    if hasattr(loaded, "backend_tokenizer"):
        return loaded.backend_tokenizer
    if (spec.path / "tokenizer.json").exists():
        return Tokenizer.from_file(str(spec.path / "tokenizer.json"))
    raise StartupError(
        f"The tokenizer of {spec.name} exists only as Python code ({type(loaded).__name__}). "
        "Use a conversion of the model that has a tokenizer.json."
    )
