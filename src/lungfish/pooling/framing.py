"""How each kind of pooling model wants an input's tokens: between special tokens, as a pair, or in a prompt."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from lungfish.chat.encoder import Encoder
from lungfish.chat.probing import reserved_markers
from lungfish.chat.template import RenderError, load_template
from lungfish.chat.vocabulary import load_tokenizer
from lungfish.errors import StartupError
from lungfish.models.recipe import Recipe
from lungfish.settings import ModelSpec

_CHARACTERS_PER_TOKEN = 8  # Few texts have more, so few are read twice.
_MOST_READ = 1 << 18  # Characters, the second time. A tokenizer holds about 70 bytes for each.
_LONGEST_WORD = 1 << 15  # Characters.
_MARGIN = 64  # Tokens past the limit, which a cut may have changed.
_QWEN_END = "<|endoftext|>"
# The prompt that Qwen3-Reranker was trained on, which conversions of it do not carry.
_QWEN_TASK = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: {task}\n'
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Framed(NamedTuple):
    tokens: list[int]  # Truncated to the limit.
    length: int  # Before that. It is an estimate for a text that is far too long.
    second: int = 0  # Where the second segment of a pair begins, for a model that tells the two apart.
    long_query: bool = False  # The query is too long beside any document.


class _Read(NamedTuple):
    tokens: list[int]  # At least as many as can be used.
    length: int


Frame = Callable[[Sequence[str]], list[Framed]]


class Framing(ABC):
    """Any number of threads may use it."""

    @abstractmethod
    def prepare(self, prompt: str, query: str, limit: int) -> Frame:
        """What frames the texts of one request. For an embedding, `query` is empty."""


def framing_of(spec: ModelSpec, recipe: Recipe) -> Framing:
    """Raises `StartupError`."""
    if spec.task == "embedding":
        return _Single(load_tokenizer(spec), recipe)
    return _Pair(load_tokenizer(spec), recipe) if recipe.encoder else _Prompted(spec, recipe)


def _read(encode: Callable[[list[str]], list[list[int]]], texts: Sequence[str], limit: int) -> list[_Read]:
    """Tokenises only as much of each text as passes the limit."""
    enough = limit + _MARGIN
    heads = [_head(text, _CHARACTERS_PER_TOKEN * enough) for text in texts]
    results = []
    for text, head, tokens in zip(texts, heads, encode(heads), strict=True):
        if len(head) < len(text) and len(tokens) < enough:
            [tokens] = encode([head := _head(text, max(_MOST_READ, 4 * len(head)))])
        # One that is not read to its end is too long, even if all that was read is spaces.
        length = max(len(tokens), enough) * len(text) // len(head) if len(head) < len(text) else len(tokens)
        results.append(_Read(tokens, length))
    return results


def _head(text: str, size: int) -> str:
    """It ends with a whole word, since some tokenizers split all of a word differently once it is cut."""
    space = text.find(" ", size, size + _LONGEST_WORD)
    return text[: size + _LONGEST_WORD if space < 0 else space]


class _Plain(Framing):
    """Tokenises as sentence-transformers does, so a special token that a text spells is that token."""

    def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
        self._tokenizer = tokenizer
        self._lower_case = recipe.lower_case

    def _encode(self, texts: list[str]) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self._lower_case else texts
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _specials(self, *samples: str) -> list[list[int]]:
        """The tokens that the tokenizer puts before the first text, and after each."""
        encoding = self._tokenizer.encode(*samples)
        gaps: list[list[int]] = [[] for _ in range(len(samples) + 1)]
        passed = 0
        for token, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if text is None:
                gaps[passed].append(token)
            else:
                passed = text + 1
        return gaps


class _Single(_Plain):
    def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
        super().__init__(tokenizer, recipe)
        self._before, self._after = self._specials("a")
        # Qwen3-Embedding pools at this token. Saving its tokenizer again can lose the rule that adds it.
        end = tokenizer.token_to_id(_QWEN_END) if recipe.assumed and not self._after else None
        self._after += [] if end is None else [end]

    def prepare(self, prompt: str, query: str, limit: int) -> Frame:
        specials = len(self._before) + len(self._after)
        room = max(0, limit - specials)

        def frame(texts: Sequence[str]) -> list[Framed]:
            read = _read(self._encode, [prompt + text for text in texts], limit)
            return [Framed(self._before + it.tokens[:room] + self._after, it.length + specials) for it in read]

        return frame


class _Pair(_Plain):
    def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
        super().__init__(tokenizer, recipe)
        self._before, self._between, self._after = self._specials("a", "b")
        types = tokenizer.encode("a", "b").type_ids
        typed = 1 in types and recipe.config.get("type_vocab_size", 2) > 1
        self._first_specials = types.index(1) - len(self._encode(["a"])[0]) if typed else None

    def prepare(self, prompt: str, query: str, limit: int) -> Frame:
        specials = len(self._before) + len(self._between) + len(self._after)
        room = max(0, limit - specials)
        [first] = _read(self._encode, [prompt + query], limit)

        def framed(second: _Read) -> Framed:
            # The longer of the two is cut first, down to half of the room.
            shorter = min(first.length, second.length, room // 2)
            kept = first.tokens[: shorter if first.length <= second.length else room - shorter]
            tokens = self._before + kept + self._between + second.tokens[: room - len(kept)] + self._after
            start = 0 if self._first_specials is None else self._first_specials + len(kept)
            return Framed(tokens, first.length + second.length + specials, start, long_query=first.length >= room)

        return lambda texts: list(map(framed, _read(self._encode, texts, limit)))


class _Prompted(Framing):
    """A decoder is asked whether the document answers the query. Neither can spell a control token."""

    def __init__(self, spec: ModelSpec, recipe: Recipe) -> None:
        self._arguments = recipe.template_arguments
        self._mark = f"{secrets.randbits(64):020d}"  # Stands for a document.
        self._template = load_template(spec.path, spec.chat_template)
        if not self._renders_pairs():
            self._template = None
            if recipe.config["model_type"] != "qwen3":
                raise StartupError(
                    f"{spec.name} has no chat template that renders a query and a document, so it cannot rerank. "
                    "Choose another model."
                )
        source = self._template.source if self._template else _QWEN_PROMPT
        self._encoder = Encoder(load_tokenizer(spec), reserved_markers(), source)

    def prepare(self, prompt: str, query: str, limit: int) -> Frame:
        guard, encode = self._encoder.guard, self._encode
        task = guard(prompt)

        def overhead(query: str) -> int:
            return len(self._encoder.encode(self._render(task, guard(query), "")))

        [asked] = _read(lambda queries: encode([guard(it) for it in queries]), [query], limit)
        ending = len(self._encoder.encode(self._render(task, "", self._mark).rpartition(self._mark)[2]))
        if asked.length >= limit or overhead(query) >= limit:  # Only documents are truncated.
            return lambda texts: [Framed([], asked.length + overhead(""), long_query=True)] * len(texts)
        guarded = guard(query)

        def prompts(documents: list[str]) -> list[list[int]]:
            return encode([self._render(task, guarded, guard(document)) for document in documents])

        def framed(read: _Read) -> Framed:
            tokens = read.tokens
            cut = tokens[: limit - ending] + tokens[len(tokens) - ending :] if len(tokens) > limit else tokens
            return Framed(cut, read.length)

        return lambda texts: list(map(framed, _read(prompts, texts, limit)))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [self._encoder.encode(text).tolist() for text in texts]

    def _render(self, task: str, query: str, document: str) -> str:
        if not self._template:
            return _QWEN_PROMPT.format(task=task or _QWEN_TASK, query=query, document=document)
        turns = [("system", task)] * bool(task) + [("query", query), ("document", document)]
        messages = [{"role": role, "content": content} for role, content in turns]
        return self._template.render(messages, [], self._arguments, self._arguments.get("add_generation_prompt", False))

    def _renders_pairs(self) -> bool:
        """A chat model's template drops these roles, or repeats any role's name without knowing it."""
        if not (self._template and "document" in self._template.source):
            return False
        try:
            return self._render("", self._mark, self._mark).count(self._mark) >= 2
        except RenderError:
            return False
