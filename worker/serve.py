"""A worker's life: load, call the controller when told to, and step while there is work."""

import contextlib
import gc
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NoReturn

from paddock.affinity import Placement, PlacementError
from paddock.affinity.pinning import confine
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import Dial, Notice, Repin, TakeTurns
from paddock.worker.engine.engine import Engine
from paddock.worker.link import Link, Mail
from paddock.worker.loading import load_engine
from paddock.worker.turns import Turns

# So that a controller that cannot be reached is not called in a tight loop.
_REDIAL_SECONDS = 0.5


def serve(agent: Connection, placement: Placement, warnings: list[str]) -> str:
    """Returns only if it cannot go on, and then says why."""
    config, models = agent.recv()
    # Loading pins this thread to one core, which any that it starts would then share with it.
    elsewhere = ThreadPoolExecutor(1, "link")
    elsewhere.submit(int).result()
    try:
        engine = load_engine(
            config,
            models,
            placement,
            lambda share: agent.send(Notice("loading", fraction=share)),
            warnings.append,
        )
        gc.freeze()
        _Worker(agent, engine, warnings, elsewhere).run()
    except PaddockError as error:
        return str(error)
    except MemoryError:
        return "not enough memory for the weights and KV cache; lower --kv-cache-size"


class _Worker:
    def __init__(
        self, agent: Connection, engine: Engine, warnings: list[str], elsewhere: ThreadPoolExecutor
    ) -> None:
        self._agent, self._engine, self._warnings = agent, engine, warnings
        self._elsewhere = elsewhere
        self._inbox = queue.SimpleQueue[Mail | Dial | Repin | TakeTurns]()
        self._link: Link | None = None
        self._turns: Turns | None = None
        self._owes_step = self._is_serving = False

    def run(self) -> NoReturn:
        self._elsewhere.submit(threading.Thread(target=self._listen_to_agent, daemon=True).start)
        self._agent.send(Notice("loaded"))
        while True:
            if not self._owes_step or not self._inbox.empty():
                self._take(self._inbox.get())
            elif self._link:
                self._link.is_busy = True
                turns = None if self._engine.is_idle() else self._turns
                with turns.taking_one() if turns else contextlib.nullcontext():
                    step = self._engine.step()
                self._link.is_busy = self._owes_step = not self._engine.is_idle()
                self._link.send(step)

    def _listen_to_agent(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._inbox.put(self._agent.recv())
        os._exit(1)  # without its agent, nobody can tell it where to call

    def _take(self, message: Mail | Dial | Repin | TakeTurns) -> None:
        engine = self._engine
        if isinstance(message, Repin):
            # If the cpuset has changed yet again, the agent will send another plan.
            with contextlib.suppress(PlacementError, RuntimeError):
                confine({cpu for team in message.teams for cpus in team for cpu in cpus})
                engine.backend.set_threads(message.teams)
        elif isinstance(message, TakeTurns):
            self._turns = Turns(message) if message.locks else None
        elif isinstance(message, Dial):
            self._hang_up()
            hello = engine.backend.instruction_set, self._warnings
            self._link = self._elsewhere.submit(
                Link, message, *hello, engine.backend.progress, self._inbox.put
            ).result()
        elif message.link is not self._link:
            pass
        elif message.work == "closed":
            time.sleep(0 if self._is_serving else _REDIAL_SECONDS)
            self._hang_up()
            self._agent.send(Notice("loaded", message.link.token))
        elif message.work == "accepted":
            self._owes_step = True  # which tells the controller what the cache holds
        else:
            if not self._is_serving:
                self._is_serving = True
                self._agent.send(Notice("serving", message.link.token))
            self._owes_step = message.link.is_busy = True
            engine.take(message.work)

    def _hang_up(self) -> None:
        if self._link:
            self._link.close()
            self._engine.start_over()
        self._link, self._owes_step, self._is_serving = None, False, False
