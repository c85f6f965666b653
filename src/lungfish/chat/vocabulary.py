"""A model's tokenizer, loaded without transformers where that is possible, and the bytes of each token."""

import re
import unicodedata
from string import ascii_lowercase
from typing import Self

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from lungfish.chat.files import damaged, read_object
from lungfish.errors import StartupError
from lungfish.message import Json
from lungfish.settings import ModelSpec

# Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_LEVEL_SPACE, _SENTENCEPIECE_SPACE = "Ġ", "▁"
_SAMPLE = ("good", "morning", "é", "漢", "🐟")
UNLISTED = "\N{LINEAR A SIGN A800}"  # A letter that no vocabulary has a token for.


class Vocabulary:
    """Goes by how the tokens are spelled, since some files name a decoder for another kind of vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.size: int = tokenizer.get_vocab_size()
        self._added = {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items()}
        self._bytes: dict[int, bytes] = {}
        space = _spelling_of_space(tokenizer)
        self._byte_level = space == _BYTE_LEVEL_SPACE
        decode = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        # A vocabulary with no space lists words, and perhaps their endings under a prefix such as "##".
        self._separator = " " if not space and decode(["a", "b"]) == "a b" else ""
        self._ending: str = getattr(tokenizer.model, "continuing_subword_prefix", None) or ""
        self.drops_first_space: bool = not self._byte_level and (
            bool(self._separator) or decode(["▁a"]) == "a" or self._round_trip("a") == " a"
        )

    @classmethod
    def load(cls, spec: ModelSpec) -> Self:
        """Raises `StartupError` if the tokenizer is damaged, or garbles text."""
        vocabulary = cls(load_tokenizer(spec))
        vocabulary._check_round_trip(spec)
        return vocabulary

    def token_bytes(self, token: int) -> bytes:
        """Empty for the ids with which a model pads its vocabulary."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self.spell(token)
        return known

    def spell(self, token: int) -> bytes:
        """As `token_bytes`, keeping nothing."""
        added = self._added.get(token)
        piece: str = added or self.tokenizer.id_to_token(token) or ""
        if not piece:
            return b""
        if self._byte_level:
            if not _BYTE_OF.keys() >= set(piece):
                return piece.encode()
            spelled = bytes(map(_BYTE_OF.__getitem__, piece))
            # An added token is whole text, so "é" in one is not the spelling of a lone byte.
            return piece.encode() if added and spelled.decode(errors="ignore").encode() != spelled else spelled
        if byte := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self._ending and piece.startswith(self._ending):
            return piece.removeprefix(self._ending).encode()
        return (self._separator + piece.replace(_SENTENCEPIECE_SPACE, " ")).encode()

    def _check_round_trip(self, spec: ModelSpec) -> None:
        """A tokenizer may normalise text, and lack some characters."""
        text = " ".join(filter(self._knows, _SAMPLE))
        normalizer, back = self.tokenizer.normalizer, self._round_trip(text)
        normalised = normalizer.normalize_str(text).replace(_SENTENCEPIECE_SPACE, " ") if normalizer else text
        if _folded(back) not in (_folded(text), _folded(normalised)):
            raise StartupError(
                f"The tokenizer in {spec.path} turns {text!r} into {back!r}, so it would garble prompts and replies. "
                "Replace its tokenizer.json with that of the original model, or use another conversion."
            )

    def _knows(self, word: str) -> bool:
        """Not every kind of model names its token for the unknown, but each gives it for what it lacks."""
        back, unknown = self._round_trip(word).strip(), self._round_trip(UNLISTED).strip()
        return bool(back) and not (unknown and unknown in back)

    def _round_trip(self, text: str) -> str:
        try:
            tokens = self.tokenizer.encode(text, add_special_tokens=False).ids
        except Exception:  # It lacks the text, and a token for the unknown. The library raises nothing narrower.
            return ""
        return b"".join(map(self.spell, tokens)).decode(errors="replace")


def _spelling_of_space(tokenizer: Tokenizer) -> str:
    """The one that starts the most tokens, since "Ġ" is also a letter. Empty if there is none."""

    def uses(space: str) -> int:
        return sum(tokenizer.model.token_to_id(space + letter) is not None for letter in ("", *ascii_lowercase))

    likeliest = max(_SENTENCEPIECE_SPACE, " ", _BYTE_LEVEL_SPACE, key=uses)
    return likeliest if uses(likeliest) else ""


def _folded(text: str) -> list[str]:
    """Its words, without case or accents."""
    return "".join(it for it in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(it)).split()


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


def _add_configured_tokens(tokenizer: Tokenizer, config: Json) -> None:
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for _, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            tokenizer.add_tokens([AddedToken(token["content"], **flags)])


def _split_as_mlx_lm_does(tokenizer: Tokenizer, config: Json) -> None:
    """Under this class transformers drops the file's rule for digits (SmolLM2 has one)."""
    steps = tokenizer.pre_tokenizer
    as_gpt2 = str(config.get("tokenizer_class")).startswith("GPT2Tokenizer")
    if as_gpt2 and isinstance(steps, pre_tokenizers.Sequence) and isinstance(steps[0], pre_tokenizers.Digits):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))


def _through_transformers(spec: ModelSpec, config: Json) -> Tokenizer:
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
