"""From a request to a job, for one model. Any number of threads may use it."""

from array import array
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

import structlog

from lungfish.chat.defaults import Defaults, settle
from lungfish.chat.encoder import Encoder
from lungfish.chat.errors import RefusedError, invalid
from lungfish.chat.expecting import Expectation, expect
from lungfish.chat.prefixes import Outline, Prefixes, shared_length
from lungfish.chat.rendering import Renderer
from lungfish.chat.style import MARKERS, Style, discover, reading_plain_text
from lungfish.chat.template import load_template, special_tokens
from lungfish.chat.vocabulary import Vocabulary
from lungfish.memory.capacity import refusal_for
from lungfish.messages.admission import Admit, Admitted, Answer, Count, Counted, Question, Refused
from lungfish.messages.conversation import Conversation, TextPrompt, TokenPrompt
from lungfish.messages.footprint import Capacity
from lungfish.messages.job import Job, Sampling
from lungfish.messages.refusal import TooLong
from lungfish.settings import ModelSpec

log = structlog.get_logger()

LONG_TEXT = 1 << 20  # Characters. A longer text is sized up in slices before it is tokenised whole.
MANY_TURNS = 2048  # So is a conversation of more turns, before it is rendered: some templates take quadratic time.
LONGEST_COUNTED = 1 << 21  # Tokens. No model reads more, so a higher count is an estimate.

_SLICE = 1 << 16
_BARRED = -1e4
# Tokens that end a turn though a converted model's configuration may not say so.
_CALL_ENDS = {
    "harmony": ("<|call|>", "<|return|>"),
    "gemma": ("<|tool_response>",),
    "glm": ("<|observation|>", "<|user|>"),
}


@dataclass(frozen=True)
class _Prepared:
    tokens: "array[int]"
    expectation: Expectation = field(default_factory=Expectation)
    stop_tokens: frozenset[int] = frozenset()
    system_end: int = 0
    history_end: int = 0


class Admitter:
    def __init__(self, spec: ModelSpec) -> None:
        """Raises `StartupError` if the model's files are damaged."""
        self._spec = spec
        self._defaults = Defaults(spec.path)
        template = load_template(spec.path)
        self._template = reading_plain_text(template) if template else None
        vocabulary = Vocabulary.load(spec)
        self._drops_first_space = vocabulary.drops_first_space
        source = self._template.source if self._template else ""
        self._encoder = Encoder(vocabulary.tokenizer, lambda text: text in MARKERS or text in source, MARKERS)
        self._style = discover(self._template, self._encoder.control) if self._template else None
        self._size = self._defaults.vocabulary_size or self._encoder.size
        eos = self._encoder.control.get(special_tokens(spec.path).get("eos_token", ""))
        self._stop_tokens = frozenset(self._defaults.stop_tokens | ({eos} if eos is not None else set()))
        self._turn_ends = self._find_turn_ends(self._style) if self._style else frozenset()
        self._prefixes = Prefixes()

    def answer(self, question: Question) -> Answer:
        try:
            return self._admit(question) if isinstance(question, Admit) else self._count(question)
        except RefusedError as error:
            return Refused(id=question.id, refusal=error.refusal)
        except RecursionError:
            too_deep = invalid("messages", "A schema or a call's arguments are nested too deeply. Flatten them.")
            return Refused(id=question.id, refusal=too_deep.refusal)

    def _count(self, count: Count) -> Counted:
        prompt = count.prompt
        try:
            if isinstance(prompt, Conversation):
                tokens = self._encode(self._renderer(prompt, LONGEST_COUNTED).prompt().text, LONGEST_COUNTED)
            else:
                tokens = self._bare(prompt, LONGEST_COUNTED)
        except RefusedError as error:
            if not isinstance(error.refusal, TooLong):
                raise
            return Counted(id=count.id, tokens=error.refusal.tokens)
        return Counted(id=count.id, tokens=len(tokens))

    def _admit(self, admit: Admit) -> Admitted:
        self._check_ids("logit_bias", max(admit.sampling.logit_bias or [0], key=lambda it: (it < 0, it)))
        if isinstance(admit.prompt, Conversation):
            prepared = self._chat(admit, admit.prompt)
        else:
            prepared = _Prepared(self._bare(admit.prompt, admit.capacity.context))
            self._check_prompt("prompt", prepared.tokens, admit.capacity)
        room = admit.capacity.context - len(prepared.tokens)
        job = Job(
            id=admit.id,
            model=admit.model.name,
            prompt=prepared.tokens.tobytes(),
            max_tokens=min(admit.max_tokens or room, room),
            stop_tokens=self._stop_tokens | prepared.stop_tokens,
            sampling=self._sampling(admit, prepared.expectation.barred),
            constraints=prepared.expectation.constraints,
            system_end=prepared.system_end,
            history_end=prepared.history_end,
        )
        return Admitted(id=admit.id, job=job, reply_format=prepared.expectation.reply_format)

    def _chat(self, admit: Admit, conversation: Conversation) -> _Prepared:
        renderer = self._renderer(conversation, admit.capacity.context)
        rendering = renderer.prompt()
        assert self._style
        expected = expect(conversation, self._style, rendering.stage, self._encoder, self._spec.thinking)
        if self._drops_first_space and rendering.stage != "answering":
            expected = replace(
                expected, reply_format=expected.reply_format.model_copy(update={"drops_first_space": True})
            )
        tokens = self._encode(rendering.text, admit.capacity.context)
        self._check_prompt("messages", tokens, admit.capacity)
        history_end = shared_length(tokens, self._encoder.encode(renderer.history()))
        # The preamble's last token may merge with the first words of a conversation.
        system_end = shared_length(tokens, self._encoder.encode(renderer.preamble())[:-1])
        if broke := self._prefixes.follow(Outline.of(conversation, renderer.arguments, tokens, history_end)):
            log.info("prefix broke", request=admit.id, **asdict(broke))
        return _Prepared(tokens, expected, self._turn_ends, system_end, history_end)

    def _renderer(self, conversation: Conversation, context: int) -> Renderer:
        if not self._template or not self._style:
            raise invalid(
                "model",
                f"{self._spec.name} has no chat template, so it cannot hold a conversation. "
                "Use /v1/completions, or serve an instruction-tuned model.",
            )
        texts = [turn.text for turn in conversation.turns]
        if len(texts) > MANY_TURNS or sum(map(len, texts)) > LONG_TEXT:
            self._refuse_far_past(context, self._encoder.guard, "".join(texts), besides=2 * len(texts))
        return Renderer(conversation, self._template, self._style, self._encoder, self._spec.thinking)

    def _bare(self, prompt: TextPrompt | TokenPrompt, context: int) -> "array[int]":
        if isinstance(prompt, TokenPrompt):
            return array("I", prompt.tokens)
        tokens, leading = self._encode(prompt.text, context), array("I", self._encoder.leading)
        return tokens if tokens[: len(leading)] == leading else leading + tokens

    def _encode(self, text: str, context: int) -> "array[int]":
        if len(text) > LONG_TEXT:
            self._refuse_far_past(context, str, text)
        return self._encoder.encode(text)

    def _refuse_far_past(self, context: int, prepare: Callable[[str], str], text: str, besides: int = 0) -> None:
        """Reads only as much as proves the text too long, and judges the rest by that."""
        tokens = 0
        for start in range(0, len(text) + 1, _SLICE):
            tokens += len(self._encoder.encode(prepare(text[start : start + _SLICE])))
            if tokens + besides > context * 1.1:
                estimate = tokens * max(len(text), 1) // max(min(start + _SLICE, len(text)), 1)
                raise RefusedError(TooLong(tokens=estimate + besides, context=context))

    def _check_prompt(self, field: str, tokens: "array[int]", capacity: Capacity) -> None:
        if not tokens:
            raise invalid(field, "The prompt is empty. Give the model at least one token to go on from.")
        self._check_ids(field, max(tokens))
        if refusal := refusal_for(capacity, len(tokens)):
            raise RefusedError(refusal)

    def _check_ids(self, field: str, worst: int) -> None:
        if not 0 <= worst < self._size:
            raise invalid(field, f"There is no token {worst} in {self._spec.name}. Use ids from 0 to {self._size - 1}.")

    def _sampling(self, admit: Admit, barred: frozenset[int]) -> Sampling:
        own = self._defaults.sampling(thinks=bool(self._style and self._style.thinks))
        sampling = settle((admit.sampling, self._spec.sampling, own), admit.seed, admit.logprobs)
        return sampling.model_copy(update={"logit_bias": sampling.logit_bias | dict.fromkeys(barred, _BARRED)})

    def _find_turn_ends(self, style: Style) -> frozenset[int]:
        control = self._encoder.control
        closers = [spelling for spelling in control if style.after_answer.lstrip().startswith(spelling)]
        return frozenset(control[it] for it in [*closers, *_CALL_ENDS.get(style.calls.syntax, ())] if it in control)
