"""Prompts cut from text that every machine has: Python's language reference and its standard library."""

import importlib
import inspect
import random
import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

MODULES = ("argparse", "configparser", "difflib", "ftplib", "logging", "mailbox", "smtplib", "tarfile", "zipfile")
REFERENCE = "\n".join(dict.fromkeys(topics.values()))
CHARACTERS_PER_TOKEN = 12  # More than any tokenizer manages, even on indented code.


class Texts:
    """The same seed gives every server the same passages, and each passage starts at a new place."""

    def __init__(self, model: Path, seed: str) -> None:
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._random = random.Random(seed)

    def prose(self, tokens: int) -> str:
        return self._passage(REFERENCE, ". ", tokens)

    def openings(self, count: int, tokens: int) -> list[str]:
        """Prose that ends in different tokens, or random weights could give two streams one reply and its experts."""
        passages: dict[int, str] = {}
        while len(passages) < count:
            passage = self.prose(tokens)
            passages.setdefault(self._tokenizer.encode(passage, add_special_tokens=False).ids[-1], passage)
        return list(passages.values())

    def paragraph(self, tokens: int) -> str:
        """Prose without its layout, as it would be indexed for search."""
        return self._passage(_without_layout(), ". ", tokens)

    def code(self, tokens: int) -> str:
        source = "\n".join(inspect.getsource(importlib.import_module(name)) for name in MODULES)
        return self._passage(source, "\n\n", tokens)

    def _passage(self, text: str, boundary: str, tokens: int) -> str:
        text += text
        start = text.index(boundary, self._random.randrange(len(text) // 2)) + len(boundary)
        text = text[start : start + tokens * CHARACTERS_PER_TOKEN].lstrip()
        _, end = self._tokenizer.encode(text, add_special_tokens=False).offsets[tokens - 1]
        return text[:end]


@cache
def _without_layout() -> str:
    return " ".join(re.sub(r"[-=*+~]{4,}|\|", " ", REFERENCE).split())


def copied_share(prompt: str, reply: str) -> float:
    """How many of the reply's runs of three words are in the prompt."""

    def triples(text: str) -> list[tuple[str, ...]]:
        words = text.split()
        return list(zip(words, words[1:], words[2:], strict=False))

    known, written = set(triples(prompt)), triples(reply)
    return sum(triple in known for triple in written) / max(len(written), 1)
