"""Ray's driver: keeps an actor on each chosen node, and reports to the controller over a pipe."""

import logging
import math
import re
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, cast

from paddock.contract.errors import PaddockError, one_line
from paddock.host.joining.trust import Invitation, follow_authorities, printable
from paddock.host.ray.node import NodeActor
from paddock.host.settings import JoinerSettings, RaySettings
from paddock.limits.lifeline import die_with

_POLL_SECONDS = 1.0
_REACH_SECONDS = 5
# Ray takes a moment to count the CPUs of a job that has just ended as free.
_FREEING_SECONDS = 3
# An actor that has not started by then has lost its CPUs to another job.
_PENDING_SECONDS = 30
_MOST_BACKOFF_SECONDS = 60


class _Node(NamedTuple):
    id: str
    name: str
    cpus: int  # to reserve
    all_cpus: float


@dataclass
class _Actor:
    node: _Node
    handle: Any
    since: float
    call: Any = None  # a reference to its next answer
    has_answered: bool = False


class _Driver:
    def __init__(self, settings: RaySettings, for_nodes: JoinerSettings, pipe: Connection) -> None:
        self._settings, self._for_nodes = settings, for_nodes
        self._pipe = pipe
        self._labels = dict(map(_parse_label, settings.ray_label))
        self._resources = dict(map(_parse_resource, settings.ray_resource))
        self._ray = _connect(settings.ray or "", settings.ray_group)
        self._actors: dict[str, _Actor] = {}
        # For each node that has failed, its back-off and when that ends.
        self._resting: dict[str, tuple[float, float]] = {}

    def run(self) -> None:
        """Until the controller closes the pipe."""
        self._wait_for_cpus()
        self._pipe.send(("connected", self._ray.util.get_node_ip_address()))
        try:
            invitation, authorities = self._pipe.recv(), follow_authorities(self._for_nodes.joining)
            self._wait_for_cpus()  # again, since the controller may have had a long download
            while not self._pipe.poll():
                if authorities:
                    invitation = replace(invitation, authorities=authorities.current())
                self._start(invitation)
                self._pipe.poll(_POLL_SECONDS)
                self._collect()
        finally:
            for actor in () if self._settings.ray_group else self._actors.values():
                self._ray.kill(actor.handle)
            self._ray.shutdown()

    def _wait_for_cpus(self) -> None:
        deadline = time.monotonic() + _FREEING_SECONDS
        while not any(self._free_nodes()):
            if time.monotonic() > deadline:
                raise PaddockError(self._describe_shortage())
            time.sleep(0.2)

    def _chosen_nodes(self) -> Iterator[tuple[dict[str, Any], dict[str, float]]]:
        """Each with its free resources."""
        free = self._ray._private.state.available_resources_per_node()
        for node in self._ray.nodes():
            has_labels = self._labels.items() <= node["Labels"].items()
            has_resources = all(name in node["Resources"] for name in self._resources)
            if node["Alive"] and has_labels and has_resources:
                yield node, free.get(node["NodeID"], {})

    def _free_nodes(self) -> Iterator[_Node]:
        """With those that another controller of the group has taken."""
        taken = self._ray.util.list_named_actors() if self._settings.ray_group else ()
        for node, free in self._chosen_nodes():
            cpus = self._settings.ray_cpus or max(1, math.floor(free.get("CPU", 0)))
            needs = {"CPU": cpus} | self._resources
            has_room = all(free.get(name, 0) >= amount for name, amount in needs.items())
            if has_room or node["NodeID"] in taken:
                name = f"{node['NodeManagerAddress']}/{node['NodeID'][:6]}"
                yield _Node(node["NodeID"], name, cpus, node["Resources"]["CPU"])

    def _describe_shortage(self) -> str:
        settings, chosen = self._settings, [free for _, free in self._chosen_nodes()]
        if not chosen:
            wanted = [f"the label {key}={value}" for key, value in self._labels.items()]
            wanted += [f"the resource {name}" for name in self._resources]
            return f"no Ray node has {' and '.join(wanted)}"
        needs = {"CPU": settings.ray_cpus or 1} | self._resources
        most = {name: max(free.get(name, 0) for free in chosen) for name in needs}
        return (
            f"Ray is short: a node needs {_amounts(needs)} free, and the most is {_amounts(most)}"
        )

    def _start(self, invitation: Invitation) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        now, names = time.monotonic(), []
        for node in self._free_nodes():
            if node.id in self._actors or now < self._resting.get(node.id, (0, 0))[1]:
                continue
            shared = {"name": node.id, "lifetime": "detached", "get_if_exists": True}
            kind = self._ray.remote(NodeActor).options(
                num_cpus=node.cpus,
                resources={name: amount for name, amount in self._resources.items() if amount},
                scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
                **shared if self._settings.ray_group else {},
            )
            self._actors[node.id] = _Actor(node, kind.remote(), now)
            names.append(node.name)
        for actor in self._actors.values():
            actor.call = actor.call or actor.handle.serve.remote(
                self._for_nodes, invitation, *actor.node[1:]
            )
        if names:
            self._pipe.send(("starting", names))

    def _collect(self) -> None:
        now = time.monotonic()
        for node_id, actor in list(self._actors.items()):
            if reason := self._find_failure(actor, now):
                self._ray.kill(self._actors.pop(node_id).handle)
                backoff = self._resting.get(node_id, (0, 0))[0]
                has_lasted = now - actor.since > _MOST_BACKOFF_SECONDS
                backoff = 1 if has_lasted else min(_MOST_BACKOFF_SECONDS, max(1, 2 * backoff))
                self._resting[node_id] = backoff, now + backoff
                self._pipe.send(("failed", (actor.node.name, printable(reason, 1000))))

    def _find_failure(self, actor: _Actor, now: float) -> str | None:
        ray = self._ray
        if ray.wait([actor.call], timeout=0)[0]:
            call, actor.call, actor.has_answered = actor.call, None, True
            try:
                return cast(str | None, ray.get(call))
            except ray.exceptions.RayError as error:
                if "No module named 'paddock" in str(error):
                    return "Paddock is not installed in its Python"
                return f"its actor has died: {one_line(error)}"
        if now - actor.since > _PENDING_SECONDS and not actor.has_answered:
            return f"Ray has not started its actor in {_PENDING_SECONDS} s"
        return None


def _parse_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise PaddockError(f"--ray-label: {text!r} is not KEY=VALUE")
    return key, value


def _parse_resource(text: str) -> tuple[str, float]:
    match = re.fullmatch(r"([^=]+)(?:=(\d{1,9}(?:\.\d+)?))?", text)
    if not match or match[1] in ("CPU", "GPU", "memory"):
        raise PaddockError(f"--ray-resource: {text!r} is not a custom resource's NAME or NAME=N")
    return match[1], float(match[2] or 0)


def _amounts(resources: dict[str, Any]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())


def _connect(address: str, group: str | None) -> Any:
    if address != "auto":  # Ray itself would go on trying for many minutes
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _REACH_SECONDS).close()
        except OSError as error:
            raise PaddockError(
                f"cannot reach Ray at {address}: {error.strerror or error}"
            ) from None
    import ray

    try:
        namespace = group and f"paddock-{group}"
        ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise PaddockError(
            f"Ray at {address} refuses our token; set RAY_AUTH_TOKEN to the cluster's"
        ) from None
    except Exception as error:
        raise PaddockError(f"cannot connect to Ray at {address}: {one_line(error)}") from None
    return ray


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    die_with(int(sys.argv[2]))
    try:
        settings, for_nodes = pipe.recv()
        _Driver(settings, for_nodes, pipe).run()
    except (EOFError, BrokenPipeError, ConnectionResetError):
        pass
    except PaddockError as error:
        pipe.send(("error", str(error)))
    except Exception as error:
        pipe.send(("error", f"Ray has failed: {one_line(error)}"))


if __name__ == "__main__":
    main()
