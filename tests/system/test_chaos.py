"""Two controllers and two hosts, each in a network of its own, under seeded faults."""

import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from hosts import SECRET, Program
from networks import wired_hosts
from servers import PADDOCK, is_gone, wait_until

FAULTS = int(os.environ.get("PADDOCK_TEST_FAULTS", 18))
# One in so many outlasts every timeout.
LONG_EVERY, LONG_SECONDS = 12, 10
KINDS = [
    *(("worker", how) for how in ("kill", "freeze")),
    *((what, how) for what in ("host", "controller") for how in ("kill", "freeze", "cut")),
    ("host", "terminate"),  # which hands its blocks on, while a controller may fail
]


class Machine:
    def __init__(self, network, stack, *arguments):
        self.network, self._stack, self._arguments = network, stack, arguments
        self.programs, self.healing = [], None
        self.start()

    def start(self):
        command = *self.network.prefix, PADDOCK, *self._arguments
        self.programs.append(self._stack.enter_context(Program(*command, env=SECRET)))
        self.process = self.programs[-1].process

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self):
        return self.network.json("http://127.0.0.1:8000/status")["workers"]

    def strike(self, how, seconds, worker=None):
        if how == "cut":
            self.network.ip("link set cable down")
            time.sleep(seconds)
            return self.network.ip("link set cable up")
        if how in ("kill", "terminate") and not worker:
            getattr(self.process, how)()
            wait_until(lambda: is_gone(self.process.pid), 60)
            # Left unreaped, so that no stranger gets its id before its group is killed at the end.
            end = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
            assert end.si_status == (signal.SIGKILL if how == "kill" else 0)
            return self.start()
        pids = [worker] if worker else [self.process.pid, *(one.pid for one in self.family())]
        for number in [signal.SIGKILL] if how == "kill" else [signal.SIGSTOP, signal.SIGCONT]:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            time.sleep(seconds * (number == signal.SIGSTOP))
        return None


@pytest.mark.timeout(240 + 5 * FAULTS)
@pytest.mark.usefixtures("free_cores")
def test_no_fault_costs_a_request_a_token_a_block_or_a_process(versions, tmp_path):
    def ready(controller):
        with contextlib.suppress(OSError):
            return {w["host"]: w["pid"] for w in controller.workers() if w["state"] == "ready"}
        return {}

    def answers():
        return crowd.wait_until(lambda: crowd.log.count("same"))

    def heal(machine, *fault):
        machine.strike(*fault)
        if machine in controllers:
            wait_until(lambda: ready(machine))
        else:
            name = str(hosts.index(machine))
            wait_until(lambda: (pid := ready(sound(controllers)[0]).get(name)) and not is_gone(pid))

    def sound(machines):
        return [
            one
            for one in machines
            if not one.healing or (one.healing.done() and not one.healing.result())
        ]

    chance, seen = random.Random(0), set()
    faults = [KINDS[n % len(KINDS)] for n in range(FAULTS)]
    chance.shuffle(faults)
    with contextlib.ExitStack() as stack:
        outside, *networks = stack.enter_context(wired_hosts(5))
        serve = "serve", versions[0], "--workers", 0, "--host", "0.0.0.0", "--allow-anonymous"
        serve += "--join-port", 50052, "--max-model-len", 512
        controllers = [Machine(one, stack, *serve) for one in networks[:2]]
        joins = [word for one in networks[:2] for word in ("--join", f"{one.address}:50052")]
        own = "--cores", 1, "--kv-cache-size", "1MiB", "--cache-dir"
        hosts = [
            Machine(one, stack, "worker", *joins, *own, tmp_path / str(n), "--host-name", n)
            for n, one in enumerate(networks[2:])
        ]
        wait_until(lambda: all(len(ready(one)) == 2 for one in controllers), 120)
        addresses = [f"{one.address}:50051" for one in networks[:2]]
        script = Path(__file__).with_name("crowd.py")
        with Program(*outside.prefix, sys.executable, script, *addresses) as crowd:
            with ThreadPoolExecutor(2) as pool:
                for number, (what, how) in enumerate(faults):
                    # A fault of a controller and one of a host may overlap.
                    pair = controllers if what == "controller" else hosts
                    crowd.wait_until(lambda pair=pair: len(sound(pair)) == 2)
                    crowd.wait_until(lambda due=answers(): answers() > due)  # noqa: B008
                    time.sleep(chance.random() / 10)
                    victim, seconds = pair[index := chance.randrange(2)], chance.random() / 2
                    seconds = LONG_SECONDS if number % LONG_EVERY == 5 else seconds
                    seen |= {
                        one for machine in sound(controllers + hosts) for one in machine.family()
                    }
                    worker = what == "worker" and wait_until(
                        lambda name=str(index): ready(sound(controllers)[0]).get(name)
                    )
                    victim.healing = pool.submit(heal, victim, how, seconds, worker)
            assert len(sound(controllers + hosts)) == 4
            crowd.wait_until(lambda: all(len(ready(one)) == 2 for one in controllers))
            crowd.wait_until(lambda due=answers() + 12: answers() > due)  # noqa: B008
            print(f"{answers()} answers under {dict(Counter(faults))}")
        for one in controllers:
            wait_until(
                lambda one=one: (
                    [
                        w["running"] + w["waiting"] + w["kv_cache"]["used_blocks"]
                        for w in one.workers()
                    ]
                    == [0, 0]
                )
            )
        living = {one for machine in controllers + hosts for one in machine.family()}
        wait_until(lambda: all(not one.is_running() or is_gone(one.pid) for one in seen - living))
        # Each has a keeper and the process that serves.
        assert sum("paddock.worker" in one.cmdline() for one in living) == 4
        logs = [one.log for machine in controllers + hosts for one in machine.programs]
        assert not [log for log in logs if "Traceback" in log]
