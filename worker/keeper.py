"""Holds a worker's packed weights, and forks each process that serves with them.

Nobody writes to those pages, so they stay where they are, and stay huge, as shared memory often
cannot. They go with the keeper, which dies with its agent.
"""

import contextlib
import gc
import os
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from paddock.affinity import Placement, PlacementError
from paddock.affinity.pinning import confine
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import Notice
from paddock.limits.lifeline import die_with
from paddock.proto import worker_pb2 as pb
from paddock.worker.backends.native import NativeBackend
from paddock.worker.cache.prefaulting import prefault
from paddock.worker.cache.tiers.donors import offering_cache
from paddock.worker.cache.tiers.opening import cache_format
from paddock.worker.engine.engine import Engine
from paddock.worker.loading import load_engine
from paddock.worker.serve import serve

_NO_MEMORY = "not enough memory for the weights and KV cache; lower --kv-cache-size"


def keep(agent: Connection, line: Connection, placement: Placement, warnings: list[str]) -> str:
    """Each process has its own `line` to the agent, since one may die in mid-message.

    It returns only if it cannot go on, and then says why.
    """
    config, models = agent.recv()

    def report(share: float) -> None:
        line.send(Notice("loading", fraction=share))

    try:
        engine = load_engine(config, models, placement, report, warnings.append)
    except PaddockError as error:
        return str(error)
    except MemoryError:
        return _NO_MEMORY
    hello = pb.Hello(
        instruction_set=engine.backend.instruction_set,
        warnings=warnings,
        tier_blocks=engine.tier_blocks,
        shares_tiers=engine.shares_tiers,
    )
    if config.can_copy_blocks and isinstance(engine.backend, NativeBackend):
        hello.cache_format = cache_format(config, engine.backend)
    gc.freeze()
    # PyTorch's threads and a GPU's context do not survive a fork.
    while child := _fork(engine) if not config.uses_torch else 0:
        line.close()
        agent.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        placement, line = agent.recv(), Connection(recv_handle(agent))
    os.dup2(line.fileno(), agent.fileno())
    line.close()
    if config.cache_dir:
        prefault(engine.backend.store.first_pages(config.max_model_len // config.block_size))
    return _serve(agent, engine, placement, hello)


def _fork(engine: Engine) -> int:
    """0 in the process that is to serve. Under strict overcommit, that may have to be this one."""
    backend, parent = engine.backend, os.getpid()
    assert isinstance(backend, NativeBackend)
    backend.set_threads([((),)])
    backend.runtime.release_cache()
    with contextlib.suppress(OSError):
        if child := os.fork():
            return child
        die_with(parent)
    return 0


def _serve(agent: Connection, engine: Engine, placement: Placement, hello: pb.Hello) -> NoReturn:
    def take_place() -> None:
        engine.backend.set_threads([team.thread_cpus for team in placement.teams])
        if isinstance(engine.backend, NativeBackend):
            engine.backend.runtime.touch_cache()

    try:
        confine(placement.cpus)
        offer = offering_cache(engine.scheduler.cache, engine.backend.store)
        with offer if hello.cache_format else contextlib.nullcontext("") as hello.cache_address:
            serve(agent, engine, hello, take_place)
    except (PaddockError, PlacementError) as error:
        agent.send(Notice("failed", str(error)))
    except MemoryError:
        agent.send(Notice("failed", _NO_MEMORY))
    os._exit(1)
