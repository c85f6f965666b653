"""Submits pooling jobs a few at a time, so that indexing fills neither the slots nor the queue that chat needs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

import trio

from lungfish.errors import first_error
from lungfish.front.pooling import PoolingJob
from lungfish.front.scheduler import SchedulerClient
from lungfish.memory.capacity import STANDARD_RUNNING
from lungfish.messages.job import Job
from lungfish.settings import ModelSpec, Settings

_JOBS_PER_REPLICA = 2  # Of one request: one that runs, and one so that the runner does not wait when that ends.


class PoolingQueue:
    """Requests take turns, a job each. Some clients send one request for every passage, all at once."""

    def __init__(self, settings: Settings, scheduler: SchedulerClient, arrivals: Iterator[int]) -> None:
        self.per_request = _JOBS_PER_REPLICA * settings.replicas
        # Half of the slots, and always one more than a request takes, so that a query can pass it.
        per_model = max((settings.max_running_requests or STANDARD_RUNNING) // 2, self.per_request + 1)
        self._places: dict[str, trio.Semaphore] = defaultdict(lambda: trio.Semaphore(per_model))
        self._scheduler = scheduler
        self._arrivals = arrivals

    async def run(self, spec: ModelSpec, jobs: Sequence[Job]) -> list[bytes]:
        """The result of each input of one request's jobs. Raises `RefusedError` or `OutdatedError`."""
        places = (trio.Semaphore(self.per_request), self._places[spec.name])
        results: list[list[bytes]] = [[] for _ in jobs]

        async def run_job(number: int) -> None:
            try:
                job = PoolingJob(jobs[number], next(self._arrivals), number > 0, self._scheduler.send)
                with self._scheduler.serving(spec, job), closing(job):
                    results[number] = await job.results()
            finally:
                for place in places:
                    place.release()

        try:
            async with trio.open_nursery() as nursery:
                for number in range(len(jobs)):
                    for place in places:
                        await place.acquire()
                    nursery.start_soon(run_job, number)
        except BaseExceptionGroup as group:
            raise first_error(group) from None
        return list(itertools.chain.from_iterable(results))
