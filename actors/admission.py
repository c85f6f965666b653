"""Admission: turns each request into tokens, or says why it can never run."""

import structlog
import trio

from lungfish.chat.admitter import Admitter
from lungfish.chat.per_model import PerModel
from lungfish.errors import StartupError
from lungfish.link import Link
from lungfish.messages.admission import TO_FRONT, Admit, Answer, Question, Refused
from lungfish.messages.refusal import Broken
from lungfish.supervision.actor import Actor

log = structlog.get_logger()

THREADS = 8  # Enough that a few huge prompts do not hold up the rest.


async def main(actor: Actor) -> None:
    admitters = PerModel(Admitter)
    threads = trio.CapacityLimiter(THREADS)

    async def answer(question: Question) -> Answer:
        try:
            admitter = await admitters.get(
                question.model, question.capacity.stamp if isinstance(question, Admit) else None
            )
            return await trio.to_thread.run_sync(admitter.answer, question, limiter=threads, abandon_on_cancel=True)
        except StartupError as error:
            return Refused(id=question.id, refusal=Broken(message=str(error)))
        except Exception as error:
            log.exception("admission failed", request=question.id)
            message = f"The server could not prepare this prompt ({type(error).__name__}). Its log has the details."
            return Refused(id=question.id, refusal=Broken(message=message))

    async def reply(link: Link[Answer, Question], question: Question) -> None:
        link.send(await answer(question))
        actor.worked()

    async def serve_front(link: Link[Answer, Question]) -> None:
        async with trio.open_nursery() as nursery:
            async for question in link:
                nursery.start_soon(reply, link, question)
            nursery.cancel_scope.cancel()

    await admitters.get(actor.settings.model)
    actor.ready()
    await actor.serve(TO_FRONT, serve_front)
