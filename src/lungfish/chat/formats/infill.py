"""Fill in the middle: the prompt that asks a code model for the text between a prefix and a suffix."""

from array import array
from collections.abc import Container
from dataclasses import dataclass

from lungfish.chat.encoder import Encoder
from lungfish.chat.vocabulary import UNLISTED


@dataclass(frozen=True)
class Infill:
    """One family's control tokens. The first two come before their texts, and the last before the reply."""

    prefix: str
    suffix: str
    middle: str | None = None
    suffix_first: bool = False

    @property
    def marks(self) -> list[str]:
        return [mark for mark in (self.prefix, self.suffix, self.middle) if mark]

    def encode(self, encoder: Encoder, prefix: str, suffix: str, adds_space: bool) -> "array[int]":
        """Both texts stay text. A tokenizer that `adds_space` before a text may do so only for the prefix."""
        # A letter that merges with nothing takes that space, and is then cut off.
        lead = UNLISTED if adds_space else ""
        before = encoder.encode(encoder.guard(prefix))
        after = encoder.encode(lead + encoder.guard(suffix))[len(encoder.encode(lead)) :]
        parts = [(self.prefix, before), (self.suffix, after)]
        tokens = array("I", encoder.leading)
        for mark, text in reversed(parts) if self.suffix_first else parts:
            tokens.append(encoder.control[mark])
            tokens += text
        if self.middle:
            tokens.append(encoder.control[self.middle])
        return tokens


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_FAMILIES = (
    Infill("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    Infill("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Stable Code, Granite Code
    Infill("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    Infill("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Infill(f"<{_BAR}fim▁begin{_BAR}>", f"<{_BAR}fim▁hole{_BAR}>", f"<{_BAR}fim▁end{_BAR}>"),  # DeepSeek
    Infill("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    Infill("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    Infill("[PREFIX]", "[SUFFIX]", suffix_first=True),  # Codestral
)
MARKS = frozenset(mark for family in _FAMILIES for mark in family.marks)
# A middle ends as a document does, or where the next file begins. A chat model's configuration lists neither.
ENDS = MARKS | {
    *("<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "<|EOT|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|repo_name|>", "<repo_name>"),
}


def infill_of(tokens: Container[str]) -> Infill | None:
    """The family whose marks are all among a tokenizer's added `tokens`."""
    return next((family for family in _FAMILIES if all(mark in tokens for mark in family.marks)), None)
