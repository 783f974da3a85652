"""Gives the kernels a placement's teams: their threads, and their memory."""

from collections.abc import Sequence

from paddock.affinity import Placement
from paddock.affinity.machine.cores import l3_of
from paddock.affinity.placement import Extent, ThreadCpus
from paddock.worker._kernels import Runtime


def start_runtime(instruction_set: str, placement: Placement) -> Runtime:
    """The calling thread becomes the first compute thread, and must be the one that steps."""
    runtime = Runtime(instruction_set, [[]])
    # Where the process's own policy will do, the cache costs nothing until it is used.
    is_placed = placement.leaves_home

    def fields(extents: Sequence[Extent]) -> list[tuple[Sequence[int], int]]:
        return [(extent.nodes, extent.size) for extent in extents if is_placed]

    runtime.form_teams(
        [
            (team.share, team.home_nodes * is_placed, fields(team.weights), fields(team.cache))
            for team in placement.teams
        ]
    )
    pin_teams(runtime, [team.thread_cpus for team in placement.teams])
    return runtime


def pin_teams(runtime: Runtime, teams: Sequence[ThreadCpus]) -> None:
    threads = [cpus for team in teams for cpus in team]
    numbers = [number for number, team in enumerate(teams) for _ in team]
    runtime.reshape(threads, numbers, [l3_of(cpus[0]) if cpus else 0 for cpus in threads])
    runtime.pin_caller()
