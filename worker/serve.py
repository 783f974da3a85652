"""A worker's life: it calls controllers when told to, and steps while there is work."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Literal, NoReturn

from paddock.affinity import PlacementError
from paddock.affinity.pinning import confine
from paddock.contract.requests import Work
from paddock.contract.supervision import Dial, HangUp, Notice, Repin, TakeTurns
from paddock.proto import worker_pb2 as pb
from paddock.worker.cache.tiers.relayed import answer
from paddock.worker.engine.engine import Engine
from paddock.worker.link import Link, Mail
from paddock.worker.switchboard import Switchboard
from paddock.worker.turns import Turns

_Message = Mail | Dial | HangUp | Repin | TakeTurns


def serve(
    agent: Connection, engine: Engine, hello: pb.Hello, take_place: Callable[[], None]
) -> NoReturn:
    # `take_place` pins this thread to one core, which any that it starts would then share with it.
    elsewhere = ThreadPoolExecutor(1, "link")
    elsewhere.submit(int).result()
    take_place()
    logging.getLogger("paddock").addHandler(_ToAgent(agent))
    _Worker(agent, engine, hello, elsewhere).run()


class _ToAgent(logging.Handler):
    """Its log has the operator's format and level."""

    def __init__(self, agent: Connection) -> None:
        super().__init__()
        self._agent = agent

    def emit(self, record: logging.LogRecord) -> None:
        # So short a message is one write, which another thread's cannot split.
        self._agent.send(Notice("warning", record.getMessage()))


class _Worker:
    def __init__(
        self, agent: Connection, engine: Engine, hello: pb.Hello, elsewhere: ThreadPoolExecutor
    ) -> None:
        self._agent, self._engine, self._hello = agent, engine, hello
        self._elsewhere = elsewhere
        self._switchboard = Switchboard(engine)
        self._inbox = queue.SimpleQueue[_Message]()
        self._links: dict[int, Link] = {}  # by caller
        self._turns: Turns | None = None
        self._owes_step = False

    def run(self) -> NoReturn:
        self._elsewhere.submit(threading.Thread(target=self._listen_to_agent, daemon=True).start)
        self._agent.send(Notice("loaded", pid=os.getpid()))
        while True:
            if not self._owes_step or not self._inbox.empty():
                self._take(self._inbox.get())
            else:
                self._step({n: link for n, link in self._links.items() if link.is_accepted})

    def _step(self, links: dict[int, Link]) -> None:
        for link in links.values():
            link.is_busy = True
        turns = None if self._engine.is_idle() else self._turns
        with turns.taking_one() if turns else contextlib.nullcontext():
            steps = self._switchboard.step(links)
        self._owes_step = not self._engine.is_idle()
        for caller, link in links.items():
            link.is_busy = self._owes_step
            link.send(steps[caller])

    def _listen_to_agent(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._inbox.put(self._agent.recv())
        os._exit(1)  # without its agent, nobody can tell it where to call

    def _take(self, message: _Message) -> None:
        engine = self._engine
        if isinstance(message, Repin):
            # If the cpuset has changed yet again, the agent will send another plan.
            with contextlib.suppress(PlacementError, RuntimeError):
                confine({cpu for team in message.teams for cpus in team for cpu in cpus})
                engine.backend.set_threads(message.teams)
        elif isinstance(message, TakeTurns):
            self._turns = Turns(message) if message.locks else None
        elif isinstance(message, HangUp):
            self._hang_up(message.caller)
        elif isinstance(message, Dial):
            self._hang_up(message.caller)
            supply = partial(answer, engine.scheduler.cache, engine.backend.store)
            link = self._links[message.caller] = self._elsewhere.submit(
                Link, message, self._hello, engine.backend.progress, self._inbox.put, supply
            ).result()
            engine.relays[message.caller] = link.ask
        elif self._links.get(message.link.caller) is message.link:
            self._take_mail(*message)

    def _take_mail(self, link: Link, work: Work | Literal["accepted", "closed"]) -> None:
        if work == "closed":
            self._hang_up(link.caller)
            self._agent.send(Notice("loaded", link.token))
            return
        self._owes_step, link.sent_at = True, 0
        if work == "accepted":
            link.is_accepted = True
            self._engine.report_whole_cache()
            return
        if not link.is_serving:
            link.is_serving = True
            self._agent.send(Notice("serving", link.token))
        link.is_busy = True
        self._switchboard.take(link.caller, work)

    def _hang_up(self, caller: int) -> None:
        if link := self._links.pop(caller, None):
            link.close()
            self._engine.forget(caller)
            self._owes_step = True  # the others learn of the room
