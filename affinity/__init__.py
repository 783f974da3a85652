"""Reads a machine and the limits set on this process, plans workers inside them, and pins.

    chosen = plan(read_topology(), read_limits(), Wishes(workers=2))
    apply_placement(chosen.workers[0])

It needs nothing else of Paddock's, and starts no thread.
"""

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine.limits import Limits, read_limits
from paddock.affinity.machine.topology import Topology, read_topology
from paddock.affinity.pinning import apply_placement
from paddock.affinity.placement import ModelSize, Placement, Plan, Team, Wishes
from paddock.affinity.planning.planner import plan

__all__ = [
    "Limits",
    "ModelSize",
    "Placement",
    "PlacementError",
    "Plan",
    "Team",
    "Topology",
    "Wishes",
    "apply_placement",
    "plan",
    "read_limits",
    "read_topology",
]
