"""What the controller knows about one place in the plan, across the processes that fill it."""

import asyncio
from dataclasses import replace
from typing import Literal, Protocol

from paddock.affinity import Placement
from paddock.errors import RequestError
from paddock.proto import worker_pb2 as pb

State = Literal["starting", "ready", "restarting", "stopped"]


class Job(Protocol):
    """A sequence to generate. `request` is always up to date, ready to be sent again."""

    request: pb.Request

    def accept(self, update: pb.Update) -> bool:
        """Returns whether it wants more."""

    def fail(self, error: RequestError) -> None: ...


class Worker:
    def __init__(self, worker_id: int, placement: Placement, load: pb.Load) -> None:
        self.id = worker_id
        self.placement = placement
        self.load = load
        self.state: State = "starting"
        self.pid = 0
        self.restarts = 0
        self.instruction_set = ""
        self.loaded_fraction = 0.0
        self.jobs: dict[int, Job] = {}
        self.has_jobs = asyncio.Event()
        self.forget_engine()

    def forget_engine(self) -> None:
        self.room = pb.Room(free_blocks=self.load.blocks)
        self.progress = 0
        self.cached_blocks: set[bytes] = set()
        self._outbox = pb.Work()
        self._has_mail = asyncio.Event()

    def start(self, job: Job) -> None:
        self.jobs[job.request.id] = job
        self.has_jobs.set()
        self._outbox.requests.append(job.request)
        self._has_mail.set()

    def abort(self, request_id: int) -> None:
        if self.jobs.pop(request_id, None):
            requests = self._outbox.requests
            for index in [at for at, unsent in enumerate(requests) if unsent.id == request_id]:
                del requests[index]
            self._outbox.aborts.append(request_id)
            self._has_mail.set()

    def repin(self, placement: Placement) -> None:
        """Takes another placement's CPUs. Its memory, and so its cache's size, stay."""
        self.placement = replace(
            self.placement, cpus=placement.cpus, thread_cpus=placement.thread_cpus
        )
        threads = [pb.Cpus(ids=cpus) for cpus in placement.thread_cpus]
        self._outbox.pinning.CopyFrom(pb.Pinning(threads=threads))
        self._has_mail.set()

    async def next_work(self) -> pb.Work:
        """All that has gathered since the last call."""
        await self._has_mail.wait()
        self._has_mail.clear()
        work, self._outbox = self._outbox, pb.Work()
        return work

    def apply(self, step: pb.Step) -> None:
        self.room, self.progress = step.room, step.progress
        self.cached_blocks.difference_update(step.lost_blocks)
        self.cached_blocks.update(step.gained_blocks)
        for update in step.updates:
            job = self.jobs.get(update.id)
            if job is None or update.attempt != job.request.attempt or job.accept(update):
                continue
            if update.finish:
                del self.jobs[update.id]
            else:
                self.abort(update.id)
