"""Admission and reply reading without a server, and one reply written in each model family's syntax."""

import functools
import tempfile
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

from lungfish.chat.admitter import Admitter
from lungfish.chat.events import CallArguments, CallEnded, CallStarted, Ended, Text, Thought
from lungfish.chat.reader import ReplyReader
from lungfish.chat.vocabulary import Vocabulary
from lungfish.messages.admission import Admit, Refused
from lungfish.messages.conversation import Conversation, Tool, UserTurn
from lungfish.messages.footprint import Capacity, Footprint
from lungfish.settings import ModelSpec, SamplingWishes
from lungfish.tokens import unpack
from tests.support.scripted import write_tokenizer
from tests.support.syntaxes import FAMILIES

WRITE = Tool(
    name="write",
    description="Writes a file.",
    parameters={
        "type": "object",
        "properties": {
            "content": {"type": "string"},
            "lines": {"type": "integer"},
            "path": {"type": "string"},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["content", "path"],
    },
)
ARGUMENTS = {"content": '  say("héllo 🐟")\n\n\\n</b>\n', "lines": 2, "path": "2024", "tags": ["a", "1"]}
THOUGHT = "A file is wanted.\n\nI will write it."

# By template: how a model writes THOUGHT, and how it calls WRITE with ARGUMENTS.
THOUGHTS = {template: family.thought.format(THOUGHT) for template, family in FAMILIES.items()}
CALLS = {template: family.write(("write", ARGUMENTS)) for template, family in FAMILIES.items()}
STREAMED = [template for template, family in FAMILIES.items() if not family.whole]

_FOLDERS = tempfile.TemporaryDirectory(prefix="lungfish-chat-")


@functools.cache
def chat_model(template, pieces=()):
    """A model's text side, which needs no weights."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
    write_tokenizer(folder, template, pieces=pieces)
    return Model(folder)


class Model:
    def __init__(self, folder, **settings):
        self.spec = ModelSpec(name="m", path=folder, **settings)
        self.admitter = Admitter(self.spec)
        self.vocabulary = Vocabulary.load(self.spec)

    def ask(self, prompt, *, context=1 << 16, max_tokens=None, **sampling):
        capacity = Capacity(
            context=context, max_running=1, budget=1 << 30, footprint=Footprint(weights=0, kv_per_token=1)
        )
        fields = {"max_tokens": max_tokens, "sampling": SamplingWishes(**sampling), "seed": 0, "logprobs": None}
        answer = self.admitter.answer(Admit(id="r", model=self.spec, capacity=capacity, prompt=prompt, **fields))
        return answer.refusal if isinstance(answer, Refused) else answer

    def admit(self, *turns, **fields):
        return self.ask(Conversation(turns=turns or [UserTurn(text="Go on.")], **fields))

    def prompt(self, *turns, **fields):
        return self.text(unpack(self.admit(*turns, **fields).job.prompt))

    def tokens(self, text):
        return self.vocabulary.tokenizer.encode(text, add_special_tokens=False).ids

    def text(self, tokens):
        return b"".join(map(self.vocabulary.token_bytes, tokens)).decode(errors="replace")


def read_pieces(admitted, pieces, *, cut_off=False, stop=()):
    """The events that each token gives, for tokens with these bytes and then, unless `cut_off`, a stop token."""
    end = len(pieces)
    job = admitted.job.model_copy(update={"stop_tokens": {end}, "max_tokens": end + (not cut_off)})
    vocabulary = SimpleNamespace(token_bytes=pieces.__getitem__, drops_first_space=False)
    reader = ReplyReader(vocabulary, job, admitted.reply_format, stop)
    return [reader.feed(token) for token in range(job.max_tokens)]


def read(admitted, text, *, cuts=None, **options):
    """A byte a token, unless `cuts` gives the offsets at which tokens end."""
    data = text.encode()
    edges = sorted({0, len(data), *(range(len(data)) if cuts is None else cuts)})
    pieces = [data[start:end] for start, end in pairwise(edges)]
    return summary(event for events in read_pieces(admitted, pieces, **options) for event in events)


def summary(events):
    reply = SimpleNamespace(thought="", text="", calls=[], ended=None)
    for event in events:
        assert reply.ended is None
        match event:
            case Thought(text):
                reply.thought += text
            case Text(text):
                reply.text += text
            case CallStarted(name):
                reply.calls.append(SimpleNamespace(name=name, json="", complete=None))
            case CallArguments(text):
                reply.calls[-1].json += text
            case CallEnded(complete):
                reply.calls[-1].complete = complete
            case Ended():
                reply.ended = event
    assert reply.ended
    assert all(call.complete is not None for call in reply.calls)
    return reply
