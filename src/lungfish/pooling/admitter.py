"""From a request's texts to jobs, for one pooling model. Any number of threads may use it."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from lungfish.chat.cancellation import check_cancelled
from lungfish.messages.admission import AdmissionError, AdmittedTexts, AdmitTexts, Refused, invalid
from lungfish.messages.job import Inputs, Job, Sampling
from lungfish.messages.refusal import InputTooLong
from lungfish.messages.texts import Texts
from lungfish.models.recipe import read_recipe
from lungfish.pooling.framing import framing_of
from lungfish.settings import ModelSpec
from lungfish.tokens import count, pack

T = TypeVar("T")

MAX_TOKENS = 1 << 22  # In one request. LangChain sends 1,000 texts, by default of 4,000 characters.
# A job is what other requests may have to queue behind, and what a death loses.
JOB_TOKENS = 8192
JOB_INPUTS = 256
_SLICE = 1 << 17  # Characters that are tokenised together, so that a refusal comes early.


class _Input(NamedTuple):
    tokens: bytes  # Packed, since a request's would take ten times the memory in lists.
    second: int


class TextAdmitter:
    def __init__(self, spec: ModelSpec) -> None:
        """Raises `StartupError` if the model cannot be served."""
        self._spec = spec
        self._recipe = read_recipe(spec)
        self._framing = framing_of(spec, self._recipe)

    def answer(self, admit: AdmitTexts) -> AdmittedTexts | Refused:
        try:
            self._check_dimensions(admit)
            inputs = self._frame(admit.texts, admit.capacity.context)
        except AdmissionError as error:
            return Refused(id=admit.id, refusal=error.refusal)
        # So a batch holds inputs of about one length, and the job that needs the most memory is refused first.
        order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].tokens))
        groups = _runs([inputs[index] for index in order], lambda it: count(it.tokens), JOB_TOKENS)
        return AdmittedTexts(id=admit.id, jobs=tuple(_job(admit, group) for group in groups), order=tuple(order))

    def _check_dimensions(self, admit: AdmitTexts) -> None:
        assert admit.capacity.footprint.inputs
        width, asked = admit.capacity.footprint.inputs.width, admit.texts.dimensions
        if asked and asked > width:
            raise invalid("dimensions", f"{self._spec.name} gives {width} dimensions. Ask for that many or fewer.")

    def _prompt(self, texts: Texts) -> str:
        recipe, model = self._recipe, self._spec.name
        name = texts.prompt_name or recipe.default_prompt
        if name and name not in recipe.prompts:
            step = f"Choose from {', '.join(recipe.prompts)}." if recipe.prompts else "It has none, so leave this out."
            raise invalid("prompt_name", f"{model} has no prompt of that name. {step}")
        prompt = texts.instruction or (recipe.prompts[name] if name else "")
        if prompt and not recipe.pools_prompt:
            raise invalid("prompt_name", f"{model} leaves its prompt out of its pooling, which is not served.")
        return prompt

    def _frame(self, texts: Texts, limit: int) -> list[_Input]:
        frame = self._framing.prepare(self._prompt(texts), texts.query or "", limit)
        inputs: list[_Input] = []
        total = 0
        for own in _runs(texts.texts, lambda text: len(text) + len(texts.query or ""), _SLICE):
            check_cancelled()
            for index, framed in enumerate(frame(own), len(inputs)):
                truncated = 0 < len(framed.tokens) <= limit
                if framed.length > limit and not (texts.truncate and truncated):
                    truncatable = truncated and not framed.long_query
                    too_long = InputTooLong(index=index, tokens=framed.length, context=limit, truncatable=truncatable)
                    raise AdmissionError(too_long)
                if not framed.tokens:
                    raise invalid("texts", f"item {index} is empty, and {self._spec.name} needs at least one token.")
                if (total := total + len(framed.tokens)) > MAX_TOKENS:
                    raise invalid(
                        "texts",
                        f"the first {index + 1} items hold more than {MAX_TOKENS} tokens, the most for one request. "
                        "Send them in several.",
                    )
                inputs.append(_Input(pack(framed.tokens), framed.second))
        return inputs


def _runs(items: Sequence[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Each holds as many as a job may, within that size, or else one."""
    run: list[T] = []
    size = 0
    for item in items:
        if run and (size + size_of(item) > most or len(run) == JOB_INPUTS):
            yield run
            run, size = [], 0
        run.append(item)
        size += size_of(item)
    yield run


def _job(admit: AdmitTexts, group: list[_Input]) -> Job:
    lengths, seconds = tuple(count(it.tokens) for it in group), tuple(it.second for it in group)
    return Job(
        id=admit.id,
        model=admit.model.name,
        stamp=admit.capacity.stamp,
        prompt=b"".join(it.tokens for it in group),
        inputs=Inputs(lengths=lengths, second_segments=seconds, dimensions=admit.texts.dimensions),
        max_tokens=1,  # So every token of the prompt is computed.
        stop_tokens=frozenset(),
        sampling=Sampling(seed=0),
    )
