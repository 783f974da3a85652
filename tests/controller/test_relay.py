"""The controller's part in a hand-over between hosts, with a donor that a test plays."""

import asyncio
import contextlib

import grpc
import pytest
from engines import SMALL, spec_of
from routers import Job, make_router

from paddock.contract.requests import RELAYED_BYTES
from paddock.controller.fleet import relay as module
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.metrics.prometheus import Metrics
from paddock.proto import worker_pb2 as pb
from paddock.proto.worker_pb2_grpc import WorkerServiceStub


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(module, "_SILENT_SECONDS", 60)


class Donor:
    def __init__(self, fleet, stack, channel):
        self.worker, self.queries = fleet.workers[0], asyncio.Queue()
        self.worker.donate_to(Job())
        self.stream = stack.enter_context(contextlib.ExitStack())
        self.relay = self.stream.enter_context(fleet.relays.to(self.worker, self.queries.put))
        self._stub = WorkerServiceStub(channel)

    def read(self, **changes):
        query = {"ticket": self.worker.ticket, "keys": [b"key"], "size": 1} | changes
        return self._stub.ReadCache(pb.ReadCacheRequest(**query))

    async def next_query(self):
        return (await self.queries.get()).query

    def answer(self, query):
        self.relay.take_answer(pb.ReadCacheResponse(id=query.id, data=bytes([query.start])))


def with_donor(test):
    async def run():
        fleet = Fleet(make_router(1)[0], SMALL, spec_of(), Metrics())
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(fleet.listening())
            channel = grpc.aio.insecure_channel(fleet.local_dial("").address)
            await test(Donor(fleet, stack, await stack.enter_async_context(channel)))

    asyncio.run(run())


def test_few_parts_are_under_way_and_a_lookup_waits_for_none():
    async def test(donor):
        for _ in range(2):  # the first leaves all the room to the second
            calls = [donor.read(start=n) for n in range(30)]
            held = [await donor.next_query() for _ in range(8)]
            lookup = donor.read(size=0, start=99)
            donor.answer(await donor.next_query())
            assert (await lookup).data == bytes([99])
            assert donor.queries.empty()
            calls[cancelled := held.pop().start].cancel()
            for _ in range(22):
                held.append(await donor.next_query())
                donor.answer(held.pop(3))
            list(map(donor.answer, held))
            for number in set(range(30)) - {cancelled}:
                assert (await calls[number]).data == bytes([number])

    with_donor(test)


def test_only_a_ticket_of_a_worker_that_is_being_left_is_good():
    async def test(donor):
        for wrong in [{"ticket": ""}, {"ticket": "é"}, {"keys": []}, {"size": RELAYED_BYTES + 1}]:
            assert not (await donor.read(**wrong)).data
        next(iter(donor.worker.donees)).leave_donor()
        assert not (await donor.read()).data
        assert donor.queries.empty()

    with_donor(test)


def test_a_silent_or_lost_donor_holds_nobody(monkeypatch):
    async def test(donor):
        with monkeypatch.context() as patch:
            patch.setattr(module, "_SILENT_SECONDS", 0.01)
            assert not (await donor.read()).data
        late = await donor.next_query()
        assert not (await donor.read()).data and donor.queries.empty()
        donor.answer(late)
        calls = [donor.read() for _ in range(12)]
        await donor.next_query()
        donor.stream.close()
        assert [(await one).data for one in calls] == [b""] * 12

    with_donor(test)
