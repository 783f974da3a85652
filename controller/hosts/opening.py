"""What a server adds in order to take other hosts: a join port, and perhaps a Ray job."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

from paddock.controller.deployment import Deployment
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.hosts.join_port import JoinPort, claim_join_port
from paddock.controller.hosts.ray_job import RayJob
from paddock.controller.hosts.reception import Reception
from paddock.controller.settings import Settings
from paddock.errors import PaddockError


class Opening(NamedTuple):
    port: JoinPort
    ray: RayJob | None

    @contextlib.asynccontextmanager
    async def receiving(
        self, deployment: Deployment, fleet: Fleet, say: Callable[[str], None]
    ) -> AsyncIterator[None]:
        """With Ray, it is entered once the nodes that are there have their workers."""
        reception = Reception(self.port, deployment, fleet)
        async with reception.running():
            say(f"Hosts join at {self.port.invitation.address}")
            if self.ray:
                await self.ray.start(
                    self.port.invitation,
                    lambda: {host.name for host in reception.hosts if host.is_ready},
                )
            yield


@contextlib.contextmanager
def opening_to_hosts(settings: Settings) -> Iterator[Opening | None]:
    if not settings.ray and (settings.ray_cpus or settings.ray_label or settings.ray_resource):
        raise PaddockError("--ray-cpus, --ray-label and --ray-resource need --ray")
    if settings.ray and settings.device == "cuda":
        raise PaddockError("--ray reserves no GPUs, so it cannot go with --device cuda")
    with RayJob(settings) if settings.ray else contextlib.nullcontext() as ray:
        port = claim_join_port(settings, ray.ip if ray else None)
        with port.socket if port else contextlib.nullcontext():
            yield Opening(port, ray) if port else None
