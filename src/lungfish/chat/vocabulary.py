"""The bytes that each token stands for."""

import re
from typing import Self

from tokenizers import Tokenizer

from lungfish.chat.files import load_tokenizer
from lungfish.settings import ModelSpec

# Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.size: int = tokenizer.get_vocab_size()
        self._added = {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items()}
        self._bytes: dict[int, bytes] = {}
        decode = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        self._byte_level = decode(["a", "Ġb"]) == "a b"
        self._separator = " " if decode(["a", "b"]) == "a b" else ""
        self.drops_first_space: bool = bool(self._separator) or decode(["▁a"]) == "a"

    @classmethod
    def load(cls, spec: ModelSpec) -> Self:
        return cls(load_tokenizer(spec))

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
            spelt = bytes(map(_BYTE_OF.__getitem__, piece))
            # An added token is whole text, so "é" in one is not the spelling of a lone byte.
            return piece.encode() if added and spelt.decode(errors="ignore").encode() != spelt else spelt
        if byte := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return (self._separator + piece.replace("▁", " ")).encode()
