"""Reads a machine and the limits set on this process, plans workers inside them, and pins.

    chosen = plan(read_topology(), read_limits(), Wishes(workers=2))
    apply_placement(chosen.workers[0])

It needs nothing else of Paddock's, and starts no thread.
"""

from paddock.affinity.errors import PlacementError
from paddock.affinity.limits import Limits, read_limits
from paddock.affinity.pinning import apply_placement
from paddock.affinity.placement import ModelSize, Placement, Plan, Wishes
from paddock.affinity.planner import plan
from paddock.affinity.topology import Topology, read_topology

__all__ = [
    "Limits",
    "ModelSize",
    "Placement",
    "PlacementError",
    "Plan",
    "Topology",
    "Wishes",
    "apply_placement",
    "plan",
    "read_limits",
    "read_topology",
]
