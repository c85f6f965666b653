"""Admission: turns each request into tokens, or says why it can never run."""

from collections.abc import Callable
from functools import partial

import structlog
import trio

from lungfish.chat.abilities import read_abilities
from lungfish.chat.admitter import Admitter
from lungfish.chat.per_model import PerModel
from lungfish.errors import StartupError
from lungfish.link import Link
from lungfish.messages.admission import (
    TO_FRONT,
    AdmitTexts,
    Answer,
    AnyQuestion,
    Count,
    Describe,
    Described,
    Lane,
    Refused,
    ToAdmission,
    Withdraw,
    Withdrawn,
    lane_of,
)
from lungfish.messages.refusal import Broken
from lungfish.pooling.admitter import TextAdmitter
from lungfish.supervision.actor import Actor

log = structlog.get_logger()

# Enough that a few huge prompts do not hold up the rest. Those of the other lanes mostly wait, for the compiler or to
# decode a large image, and a request whose schemas or images are remembered should not.
THREADS: dict[Lane, int] = {"plain": 8, "grammar": 16, "images": 16, "texts": 4, "many texts": 2}


async def main(actor: Actor) -> None:
    admitters, text_admitters, abilities = PerModel(Admitter), PerModel(TextAdmitter), PerModel(read_abilities)
    lanes = {lane: trio.CapacityLimiter(threads) for lane, threads in THREADS.items()}

    async def answer(question: AnyQuestion) -> Answer:
        try:
            if isinstance(question, Describe):
                return Described(id=question.id, abilities=await abilities.get(question.model))
            stamp = None if isinstance(question, Count) else question.capacity.stamp
            work: Callable[[], Answer]
            if isinstance(question, AdmitTexts):
                work = partial((await text_admitters.get(question.model, stamp)).answer, question)
            else:
                work = partial((await admitters.get(question.model, stamp)).answer, question)
            threads = lanes[lane_of(question)]
            return await trio.to_thread.run_sync(work, limiter=threads, abandon_on_cancel=True)
        except StartupError as error:
            return Refused(id=question.id, refusal=Broken(message=str(error)))
        except Exception as error:
            log.exception("admission failed", request=question.id)
            message = f"The server could not prepare this prompt ({type(error).__name__}). Its log has the details."
            return Refused(id=question.id, refusal=Broken(message=message))

    async def serve_front(link: Link[Answer, ToAdmission]) -> None:
        unanswered: dict[str, trio.CancelScope] = {}

        async def reply(question: AnyQuestion) -> None:
            result: Answer = Withdrawn(id=question.id)
            with unanswered[question.id]:
                result = await answer(question)
            del unanswered[question.id]
            link.send(result)
            actor.worked()

        async with trio.open_nursery() as nursery:
            async for message in link:
                if not isinstance(message, Withdraw):
                    unanswered[message.id] = trio.CancelScope()
                    nursery.start_soon(reply, message)
                elif message.id in unanswered:
                    unanswered[message.id].cancel()
            nursery.cancel_scope.cancel()

    await (admitters if actor.settings.model.task == "chat" else text_admitters).get(actor.settings.model)
    actor.ready()
    await actor.serve(TO_FRONT, serve_front)
