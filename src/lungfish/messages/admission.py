"""The link between the front and admission. Admission keeps no request, so the front may simply ask again."""

from lungfish.message import Message
from lungfish.messages.conversation import Prompt
from lungfish.messages.ends import End
from lungfish.messages.footprint import Capacity
from lungfish.messages.job import Job
from lungfish.messages.refusal import Invalid, Refusal
from lungfish.messages.reply_format import ReplyFormat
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


class Count(Message):
    id: str
    model: ModelSpec
    prompt: Prompt


class Admitted(Message):
    id: str
    job: Job
    reply_format: ReplyFormat


class Counted(Message):
    id: str
    tokens: int


class Refused(Message):
    id: str
    refusal: Refusal


class AdmissionError(Exception):
    """Any stage of admission raises it, to have the question `Refused`."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def invalid(field: str, message: str) -> AdmissionError:
    return AdmissionError(Invalid(field=field, message=message))


Question = Admit | Count
Answer = Admitted | Counted | Refused

TO_ADMISSION = End[Question, Answer](peer="admission", receives=Answer)
TO_FRONT = End[Answer, Question](peer="front", receives=Question)
