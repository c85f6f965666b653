"""The link between the front and admission. Admission keeps no request, so the front may simply ask again."""

from typing import Literal

from lungfish.message import Message
from lungfish.messages.conversation import Conversation, Prompt, TextPrompt
from lungfish.messages.ends import End
from lungfish.messages.footprint import Capacity
from lungfish.messages.job import Job
from lungfish.messages.refusal import Invalid, Refusal
from lungfish.messages.reply_format import ReplyFormat
from lungfish.messages.texts import Texts
from lungfish.settings import ModelSpec, SamplingWishes


class Admit(Message):
    id: str
    model: ModelSpec
    capacity: Capacity
    prompt: Prompt
    max_tokens: int | None
    sampling: SamplingWishes
    seed: int
    logprobs: int | None
    scores_prompt: bool = False


class AdmitTexts(Message):
    id: str
    model: ModelSpec
    capacity: Capacity
    texts: Texts


class Count(Message):
    id: str
    model: ModelSpec
    prompt: Prompt


class Describe(Message):
    id: str
    model: ModelSpec


class Withdraw(Message):
    """The client has gone. The question still gets one answer: `Withdrawn`, unless another is on its way."""

    id: str


class Admitted(Message):
    id: str
    job: Job
    reply_format: ReplyFormat


class AdmittedTexts(Message):
    id: str
    jobs: tuple[Job, ...]
    order: tuple[int, ...]  # For each input of those jobs in turn, the index of its text.


class Counted(Message):
    id: str
    tokens: int


class Abilities(Message):
    template: str = ""  # The source of its chat template.
    thinks: bool = False
    fills: bool = False  # It has fill-in-the-middle tokens.


class Described(Message):
    id: str
    abilities: Abilities


class Refused(Message):
    id: str
    refusal: Refusal


class Withdrawn(Message):
    id: str


class AdmissionError(Exception):
    """Any stage of admission raises it, to have the question `Refused`."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def invalid(field: str, message: str) -> AdmissionError:
    return AdmissionError(Invalid(field=field, message=message))


Question = Admit | Count  # For a chat model.
AnyQuestion = Question | AdmitTexts | Describe
ToAdmission = AnyQuestion | Withdraw
Answer = Admitted | AdmittedTexts | Counted | Described | Refused | Withdrawn

TO_ADMISSION = End[ToAdmission, Answer](peer="admission", receives=Answer)
TO_FRONT = End[Answer, ToAdmission](peer="front", receives=ToAdmission)


Lane = Literal["plain", "grammar", "images", "texts", "many texts"]
_MANY_CHARACTERS = 1 << 16


def lane_of(question: AnyQuestion) -> Lane:
    """Some questions may wait for the compiler or take long to decode or tokenise, so both ends queue them apart."""
    if isinstance(question, AdmitTexts):
        return "many texts" if sum(map(len, question.texts.texts)) > _MANY_CHARACTERS else "texts"
    if isinstance(question, Describe) or not isinstance(question.prompt, Conversation | TextPrompt):
        return "plain"
    if isinstance(question.prompt, Conversation) and question.prompt.has_attachments:
        return "images"
    return "grammar" if isinstance(question, Admit) and question.prompt.constrained else "plain"
