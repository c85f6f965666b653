"""From text to tokens, such that only a template can write a control token.

Users' text is `guard`ed before a template sees it: a secret nonce goes inside every control token's spelling. After
rendering, the spellings that are still whole become secret aliases and the nonces come out. The tokenizer knows
control tokens only by their aliases, so it treats the template's as usual, and the users' as ordinary characters.
"""

import re
import secrets
import threading
from array import array
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lungfish.chat.cancellation import check_cancelled

CACHED_CHARACTERS = 1 << 23

_SLICE = 1 << 16
_TAG = re.compile(r"\s*[<\[].*[>\]]\s*", re.DOTALL)
_BAR = re.compile("[|\N{FULLWIDTH VERTICAL LINE}]")
# Half a tag at either end of a text, which a template's own bracket could complete, as in `<KEY>` or `<tag=KEY>`.
_UNCLOSED = re.compile(r"[<\[](?=[^\s<>\[\]]*+\s*\Z)")
_UNOPENED = re.compile(rf"{_BAR.pattern}|[^\s<>\[\]]*+[>\]]")


class Encoder:
    """It changes the tokenizer, which nothing else may use afterwards.

    An added tag such as `<table>` is a control token only if it is one of the `markers` or in the template's `source`.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str] = (), source: str = "") -> None:
        self.size: int = tokenizer.get_vocab_size()
        control = {
            token: it
            for token, it in tokenizer.get_added_tokens_decoder().items()
            if it.special
            or it.content in markers
            or (_TAG.fullmatch(it.content) and (_BAR.search(it.content) or it.content in source))
        }
        self.control: dict[str, int] = {it.content: token for token, it in control.items()}
        plain, framed = (tokenizer.encode("a", add_special_tokens=frame).ids for frame in (False, True))
        self.leading: list[int] = framed[: framed.index(plain[0])] if plain else []  # Such as BOS, for a text prompt.

        # Digits pass through every filter of a template unchanged.
        self._nonce = f"{secrets.randbits(96):029d}"
        self._spelling = re.compile(_any_of(self.control))
        self._inside = re.compile(f"(?={_any_of({*self.control, *markers})}).", re.DOTALL)
        self._longest = max(map(len, {*self.control, *markers}), default=0)
        self._alias = {it.content: f"\ue000{self._nonce[::-1]}:{token}\ue001" for token, it in control.items()}
        self._splits = {it.content for it in control.values() if not it.lstrip and not it.single_word}
        tokenizer.add_special_tokens([_like(it, it.content, special=True) for it in control.values()])
        tokenizer.add_tokens([_like(it, self._alias[it.content], special=False) for it in control.values()])
        tokenizer.encode_special_tokens = True
        self._tokenizer = tokenizer
        self._unaliased = {tokenizer.token_to_id(self._alias[it.content]): token for token, it in control.items()}
        unknown = getattr(tokenizer.model, "unk_token", None) or "<unk>"
        self._forged = {token: it.content for token, it in control.items() if it.content != unknown}

        self._lock = threading.Lock()
        self._cache: OrderedDict[str, array[int]] = OrderedDict()
        self._cached = 0

    def guard(self, value: Any) -> Any:
        """Puts the nonce into every control token and marker that a string of this JSON value spells."""
        match value:
            case str():
                text = self._nonce.join(self._cut_inside_markers(value))
                if unclosed := _UNCLOSED.match(text, max(text.rfind("<"), text.rfind("["), 0)):
                    text = text[: unclosed.end()] + self._nonce + text[unclosed.end() :]
                return self._nonce + text if _UNOPENED.match(text) else text
            case list() | tuple():
                return [self.guard(item) for item in value]
            case dict():
                return {self.guard(key): self.guard(item) for key, item in value.items()}
        return value

    def _cut_inside_markers(self, text: str) -> Iterator[str]:
        """Searches in slices, since a search holds the interpreter's lock, which other requests need."""
        cut = 0
        for start in range(0, len(text), _SLICE):
            check_cancelled()
            for found in self._inside.finditer(text, start, start + _SLICE + self._longest):
                if found.start() < start + _SLICE:
                    yield text[cut : found.end()]
                    cut = found.end()
        yield text[cut:]

    def encode(self, text: str) -> "array[int]":
        """An agent sends its history again with every turn, so the segments between control tokens are cached."""
        check_cancelled()
        segments = self._segments(text)
        with self._lock:
            known = {segment: self._cache[segment] for segment in segments if segment in self._cache}
        missing = list(set(segments) - known.keys())
        # Only the batch calls let go of the interpreter's lock.
        encodings = self._tokenizer.encode_batch_fast(missing, add_special_tokens=False) if missing else []
        known |= {segment: self._resolved(encoding.ids) for segment, encoding in zip(missing, encodings, strict=True)}
        self._remember(known)
        tokens = array("I")
        for segment in segments:
            tokens += known[segment]
        return tokens

    def _segments(self, text: str) -> list[str]:
        """Cut where the tokenizer itself would start afresh."""
        segments: list[list[str]] = [[]]
        start = 0
        for found in self._spelling.finditer(text):
            segments[-1].append(text[start : found.start()])
            if found[0] in self._splits:
                segments.append([])
            segments[-1].append(self._alias[found[0]])
            start = found.end()
        segments[-1].append(text[start:])
        return ["".join(pieces).replace(self._nonce, "") for pieces in segments]

    def _resolved(self, tokens: list[int]) -> "array[int]":
        if not self._forged.keys().isdisjoint(tokens):
            # BPE can merge plain text into a control token, if the vocabulary also lists that as a word.
            tokens = [piece for token in tokens for piece in self._spelled_out(token)]
        return array("I", map(self._unaliased.get, tokens, tokens))

    def _spelled_out(self, token: int) -> list[int]:
        if token not in self._forged:
            return [token]
        return [piece.id for character in self._forged[token] for piece in self._tokenizer.model.tokenize(character)]

    def _remember(self, used: "dict[str, array[int]]") -> None:
        with self._lock:
            for segment, tokens in used.items():
                if segment not in self._cache:
                    self._cached += len(segment)
                self._cache[segment] = tokens
                self._cache.move_to_end(segment)
            while self._cached > CACHED_CHARACTERS:
                self._cached -= len(self._cache.popitem(last=False)[0])


def _like(token: AddedToken, content: str, special: bool) -> AddedToken:
    flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(content, special=special, **flags)


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest match, shaped as a trie, since some vocabularies have thousands of control tokens."""
    ordered = sorted(words)
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    if not branches:
        return "" if ordered else "(?!)"
    if not ordered[0]:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
