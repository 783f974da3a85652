"""What crosses between a joined host and its controller, to protobuf and back."""

from dataclasses import asdict
from typing import Any

from paddock.affinity import Placement, Team, Topology
from paddock.affinity.observing import Whereabouts
from paddock.affinity.placement import Extent
from paddock.contract.supervision import WorkerReport
from paddock.contract.wire import fields_of
from paddock.host.joining.trust import printable
from paddock.proto import inference_pb2 as api
from paddock.proto import join_pb2 as join


def encode_nodes(topology: Topology) -> list[api.NodeStatus]:
    sockets = {core.node: core.package for core in topology.cores}
    return [
        api.NodeStatus(
            id=node.id,
            socket=next((sockets[n] for n in (node.id, *sorted(node.owners)) if n in sockets), 0),
            kind=node.kind,
            cpus=sorted(node.cpus),
            total_bytes=node.total,
        )
        for node in topology.nodes.values()
    ]


def encode_report(report: WorkerReport) -> join.WorkerReport:
    placement = asdict(report.placement)
    for team in placement["teams"]:
        team["thread_cpus"] = [{"ids": cpus} for cpus in team["thread_cpus"]]
    fields: dict[str, Any] = report._asdict() | {"placement": join.Placement(**placement)}
    return join.WorkerReport(**fields)


def decode_report(report: join.WorkerReport) -> WorkerReport:
    sent = report.placement
    placement: dict[str, Any] = fields_of(sent) | {"teams": tuple(map(_decode_team, sent.teams))}
    if sent.HasField("spill"):
        placement["spill"] = Extent(**fields_of(sent.spill))
    own: dict[str, Any] = {
        "placement": Placement(**placement),
        "cause": printable(report.cause, 400),
    }
    return WorkerReport(**fields_of(report) | own)


def _decode_team(team: join.Team) -> Team:
    own: dict[str, Any] = {
        "thread_cpus": tuple(tuple(cpus.ids) for cpus in team.thread_cpus),
        "weights": tuple(Extent(**fields_of(one)) for one in team.weights),
        "cache": tuple(Extent(**fields_of(one)) for one in team.cache),
    }
    return Team(**fields_of(team) | own)


def encode_observations(seen: dict[int, Whereabouts]) -> join.Observations:
    return join.Observations(
        processes={
            pid: join.Whereabouts(cpus=sorted(one.cpus), bytes_by_node=one.bytes_by_node)
            for pid, one in seen.items()
        }
    )


def decode_observations(seen: join.Observations) -> dict[int, Whereabouts]:
    return {
        pid: Whereabouts(frozenset(one.cpus), dict(sorted(one.bytes_by_node.items())))
        for pid, one in seen.processes.items()
    }
