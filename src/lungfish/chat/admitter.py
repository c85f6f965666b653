"""From a request to a job, for one model. Any number of threads may use it."""

from array import array
from collections.abc import Callable, Iterable, Iterator

import structlog

from lungfish.chat.constraints import constrain, constrain_text
from lungfish.chat.encoder import Encoder
from lungfish.chat.files import ModelDefaults, special_tokens
from lungfish.chat.formats import infill
from lungfish.chat.prefixes import Prefixes, shared_length
from lungfish.chat.probing import ChatFormat, discover, reserved_markers, unreadable
from lungfish.chat.rendering import Renderer
from lungfish.chat.schema import to_json
from lungfish.chat.template import load_template
from lungfish.chat.viewer import View, Viewer
from lungfish.chat.vocabulary import Vocabulary
from lungfish.memory.capacity import least_scoring, refusal_for
from lungfish.message import Json
from lungfish.messages.admission import (
    AdmissionError,
    Admit,
    Admitted,
    Answer,
    Count,
    Counted,
    Question,
    Refused,
    invalid,
)
from lungfish.messages.conversation import (
    AssistantTurn,
    Conversation,
    InfillPrompt,
    PlainPrompt,
    TextPrompt,
    TokenPrompt,
)
from lungfish.messages.footprint import Capacity
from lungfish.messages.job import Image, Job, Sampling
from lungfish.messages.refusal import TooLong
from lungfish.messages.reply_format import ReplyFormat
from lungfish.settings import ModelSpec
from lungfish.tokens import count

log = structlog.get_logger()

LONG_TEXT = 1 << 20  # Characters. A longer text is measured in slices before it is tokenised.
MANY_TURNS = 2048  # So is a conversation of more turns, before it is rendered: some templates take quadratic time.
# Characters. A template may shorten or drop what is not a turn's text, so up to this much is rendered, then measured.
LONG_EXTRAS = 1 << 23
LONGEST_COUNTED = 1 << 21  # Tokens. No model reads more, so a higher count is an estimate.

_SLICE = 1 << 16
_BARRED = -1e4

_Encoded = tuple["array[int]", tuple[Image, ...]]


class Admitter:
    def __init__(self, spec: ModelSpec) -> None:
        """Raises `StartupError` if the model's files are damaged."""
        self._spec = spec
        template, vocabulary = load_template(spec.path, spec.chat_template), Vocabulary.load(spec)
        markers = {*reserved_markers(), *infill.MARKS}
        self._encoder = Encoder(vocabulary.tokenizer, markers, template.source if template else "")
        self._adds_space = vocabulary.drops_first_space
        self._chat = discover(template, self._encoder.control) if template else None
        if self._chat and (advice := unreadable(self._chat)):
            log.warning("the chat template is not fully understood", model=spec.name, advice=advice)
        self._defaults = ModelDefaults(spec.path, thinks=bool(self._chat and self._chat.style.thinks))
        self._size = self._defaults.vocabulary_size or self._encoder.size
        self._stop_tokens = self._defaults.stop_tokens | self._ids(special_tokens(spec.path).get("eos_token", ""))
        self._turn_ends = self._find_turn_ends(self._chat) if self._chat else set()
        self._prefixes = Prefixes()
        self._viewer = Viewer(spec, self._chat.template, self._encoder) if self._chat else None

    def answer(self, question: Question) -> Answer:
        try:
            return self._admit(question) if isinstance(question, Admit) else self._count(question)
        except AdmissionError as error:
            return Refused(id=question.id, refusal=error.refusal)
        except RecursionError:
            too_deep = invalid("messages", "A schema or a call's arguments are nested too deeply. Flatten them.")
            return Refused(id=question.id, refusal=too_deep.refusal)

    def _count(self, question: Count) -> Counted:
        prompt = question.prompt
        try:
            if isinstance(prompt, Conversation):
                renderer, view = self._renderer(prompt, LONGEST_COUNTED)
                tokens, _ = self._encode(renderer.prompt()[0], LONGEST_COUNTED, view)
            else:
                tokens = self._plain(prompt, LONGEST_COUNTED)
        except AdmissionError as error:
            if not isinstance(error.refusal, TooLong):
                raise
            return Counted(id=question.id, tokens=error.refusal.tokens)
        return Counted(id=question.id, tokens=len(tokens))

    def _admit(self, admit: Admit) -> Admitted:
        if biased := admit.sampling.logit_bias:
            for token in (max(biased), min(biased)):
                self._check_id("logit_bias", token)
        if isinstance(admit.prompt, Conversation):
            return self._admit_conversation(admit, admit.prompt)
        job = self._job(admit, "prompt", self._plain(admit.prompt, admit.capacity.context))
        if isinstance(admit.prompt, InfillPrompt):
            job = job.model_copy(update={"stop_tokens": job.stop_tokens | self._ids(*infill.ENDS)})
        elif isinstance(admit.prompt, TextPrompt):
            job = job.model_copy(update={"constraints": constrain_text(admit.prompt.output_schema)})
        return Admitted(id=admit.id, job=job, reply_format=ReplyFormat())

    def _admit_conversation(
        self, admit: Admit, conversation: Conversation, too_costly: frozenset[str] = frozenset()
    ) -> Admitted:
        capacity = admit.capacity
        renderer, view = self._renderer(conversation, capacity.context, bool(capacity.footprint.tower), too_costly)
        text, stage = renderer.prompt()
        assert self._chat
        tokens, images = self._encode(text, capacity.context, view)
        barred = self._ids(*self._chat.syntax.call_tokens) if conversation.forbids_calls else ()
        job = self._job(admit, "messages", tokens, barred).model_copy(update={"images": images})
        if more := _too_costly(job, capacity):
            return self._admit_conversation(admit, conversation, too_costly | more)
        # Only now, so that a prompt that is too long compiles nothing.
        constraints, reply_format = constrain(conversation, self._chat, stage, self._encoder, self._spec.thinking)
        history_end = shared_length(tokens, self._tokens(renderer.history(), view)[0])
        self._prefixes.follow(admit.id, view.conversation, renderer.arguments, tokens, history_end)
        fields = {
            "stop_tokens": job.stop_tokens | self._turn_ends,
            "constraints": constraints,
            # The preamble's last token may merge with the first words of a conversation.
            "system_end": shared_length(tokens, self._tokens(renderer.preamble(), view)[0][:-1]),
            "history_end": history_end,
        }
        return Admitted(id=admit.id, job=job.model_copy(update=fields), reply_format=reply_format)

    def _job(self, admit: Admit, field: str, tokens: "array[int]", barred: Iterable[int] = ()) -> Job:
        if not tokens:
            raise invalid(field, "The prompt is empty. Give the model at least one token to go on from.")
        self._check_id(field, max(tokens))
        scoring = least_scoring(admit.capacity.footprint) if admit.scores_prompt else 0
        if refusal := refusal_for(admit.capacity, len(tokens), scoring):
            raise AdmissionError(refusal)
        sampling: Json = {}
        for source in (self._defaults.sampling, self._spec.sampling, admit.sampling):  # The last to set a value wins.
            sampling |= source.model_dump(exclude_none=True)
        sampling["logit_bias"] = sampling.get("logit_bias", {}) | dict.fromkeys(barred, _BARRED)
        room = admit.capacity.context - len(tokens)
        return Job(
            id=admit.id,
            model=admit.model.name,
            stamp=admit.capacity.stamp,
            prompt=tokens.tobytes(),
            # A request for no reply still draws one token, which the front leaves out.
            max_tokens=room if admit.max_tokens is None else min(max(1, admit.max_tokens), room),
            stop_tokens=self._stop_tokens,
            sampling=Sampling(seed=admit.seed, logprobs=admit.logprobs, **sampling),
            scores_prompt=admit.scores_prompt,
        )

    def _renderer(
        self, conversation: Conversation, context: int, tower: bool = True, too_costly: frozenset[str] = frozenset()
    ) -> tuple[Renderer, View]:
        if not (self._chat and self._viewer):
            raise invalid(
                "model",
                f"{self._spec.name} has no chat template, so it cannot hold a conversation. "
                "Use /v1/completions, or serve an instruction-tuned model.",
            )
        view = self._viewer.view(conversation, context, tower, too_costly)
        conversation = view.conversation
        texts = [turn.text for turn in conversation.turns]
        if sum(map(len, extras := list(_extras(conversation)))) > LONG_EXTRAS:
            texts += extras
        if (turns := len(conversation.turns)) > MANY_TURNS or sum(map(len, texts)) > LONG_TEXT:
            self._refuse_far_past(context, self._encoder.guard, "".join(texts), besides=2 * turns)
        content = view.encoder.content if view.encoder else str
        return Renderer(conversation, self._chat, self._encoder, self._spec.thinking, content), view

    def _plain(self, prompt: PlainPrompt, context: int) -> "array[int]":
        if isinstance(prompt, TokenPrompt):
            return array("I", prompt.tokens)
        if isinstance(prompt, InfillPrompt):
            return self._infill(prompt, context)
        tokens, leading = self._encode(prompt.text, context)[0], array("I", self._encoder.leading)
        return tokens if tokens[: len(leading)] == leading else leading + tokens

    def _infill(self, prompt: InfillPrompt, context: int) -> "array[int]":
        if not (family := infill.infill_of(self._encoder.control)):
            raise invalid(
                "suffix",
                f"{self._spec.name} has no fill-in-the-middle tokens. "
                "Leave `suffix` out, or use a code model that has them, such as Qwen2.5-Coder.",
            )
        if len(prompt.prefix) + len(prompt.suffix) > LONG_TEXT:
            self._refuse_far_past(context, self._encoder.guard, prompt.prefix + prompt.suffix)
        return family.encode(self._encoder, prompt.prefix, prompt.suffix, self._adds_space)

    def _encode(self, text: str, context: int, view: View | None = None) -> _Encoded:
        if len(text) > LONG_TEXT:
            self._refuse_far_past(context, str, text)
        return self._tokens(text, view)

    def _tokens(self, text: str, view: View | None = None) -> _Encoded:
        if view and view.encoder:
            return view.encoder.encode(text, view.shown)
        return self._encoder.encode(text), ()

    def _refuse_far_past(self, context: int, prepare: Callable[[str], str], text: str, besides: int = 0) -> None:
        """Reads only as much as proves the text too long, and estimates the rest from that."""
        tokens = 0
        for start in range(0, len(text) + 1, _SLICE):
            tokens += len(self._encoder.encode(prepare(text[start : start + _SLICE])))
            if tokens + besides > context * 1.1:
                estimate = tokens * max(len(text), 1) // max(min(start + _SLICE, len(text)), 1)
                raise AdmissionError(TooLong(tokens=estimate + besides, context=context))

    def _check_id(self, field: str, token: int) -> None:
        if not 0 <= token < self._size:
            raise invalid(field, f"There is no token {token} in {self._spec.name}. Use ids from 0 to {self._size - 1}.")

    def _ids(self, *spellings: str) -> set[int]:
        return {self._encoder.control[it] for it in spellings if it in self._encoder.control}

    def _find_turn_ends(self, chat: ChatFormat) -> set[int]:
        """A converted model's configuration may not list them."""
        closers = [it for it in self._encoder.control if chat.style.after_answer.lstrip().startswith(it)]
        return self._ids(*closers, *chat.syntax.stop_tokens)


def _too_costly(job: Job, capacity: Capacity) -> frozenset[str]:
    """The digests of the images that memory has no room for: those that do not fit alone, or else all."""

    def fit(*images: Image) -> bool:
        besides = capacity.footprint.to_start(job.model_copy(update={"images": images}))
        return not refusal_for(capacity, count(job.prompt), besides)

    if not job.images or fit(*job.images):
        return frozenset()
    return frozenset(image.digest for image in [it for it in job.images if not fit(it)] or job.images)


def _extras(conversation: Conversation) -> Iterator[str]:
    """All that a template is given, besides the text of each turn."""
    yield to_json(conversation.template_arguments)
    for tool in conversation.tools:
        if not tool.deferred:
            yield from (tool.name, tool.description, to_json(tool.parameters))
    for turn in conversation.turns:
        if isinstance(turn, AssistantTurn):
            yield turn.thinking
            for call in turn.calls:
                yield from (call.name, call.arguments)
