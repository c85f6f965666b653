"""Admission: turns each request into tokens, or says why it can never run."""

from collections import defaultdict

import structlog
import trio

from lungfish.chat.admitter import Admitter
from lungfish.errors import StartupError
from lungfish.link import Link
from lungfish.messages.admission import TO_FRONT, Answer, Question, Refused
from lungfish.messages.refusal import Broken
from lungfish.settings import ModelSpec
from lungfish.supervision.actor import Actor

log = structlog.get_logger()

THREADS = 8  # Enough that a few huge prompts do not hold up the rest.


async def main(actor: Actor) -> None:
    admitters: dict[str, Admitter] = {}
    loading: dict[str, trio.Lock] = defaultdict(trio.Lock)
    threads = trio.CapacityLimiter(THREADS)

    async def admitter_for(spec: ModelSpec) -> Admitter:
        async with loading[key := spec.model_dump_json()]:
            if key not in admitters:
                admitters[key] = await trio.to_thread.run_sync(Admitter, spec)
        return admitters[key]

    async def answer(question: Question) -> Answer:
        try:
            admitter = await admitter_for(question.model)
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

    await admitter_for(actor.settings.model)
    actor.ready()
    await actor.serve(TO_FRONT, serve_front)
