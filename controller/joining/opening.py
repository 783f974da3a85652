"""What a server adds in order to take other hosts: a join port, and perhaps a Ray job."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

from paddock.contract.errors import PaddockError
from paddock.controller.deploying.admin import ModelAdmin
from paddock.controller.deploying.manager import ModelManager
from paddock.controller.joining.join_port import JoinPort, claim_join_port
from paddock.controller.joining.join_service import JoinService
from paddock.controller.settings import Settings
from paddock.host.joining.trust import read_secret
from paddock.host.ray.job import RayJob


class Opening(NamedTuple):
    port: JoinPort
    ray: RayJob | None

    @contextlib.asynccontextmanager
    async def receiving(
        self, manager: ModelManager, admin: ModelAdmin, say: Callable[[str], None]
    ) -> AsyncIterator[None]:
        """With Ray, it is entered once the nodes that are there have their workers."""
        join_service = JoinService(self.port, manager, admin)
        async with join_service.running():
            say(f"Hosts join at {self.port.invitation.address}")
            if self.ray:
                join_service.logs_refusals = False  # starting Ray tells of each node that fails
                await self.ray.start(self.port.invitation, join_service.ready_hosts)
            join_service.logs_refusals = True
            yield


@contextlib.contextmanager
def opening_to_hosts(settings: Settings) -> Iterator[Opening | None]:
    wanted = settings.ray
    if not wanted.ray and any(vars(wanted).values()):
        raise PaddockError("--ray-cpus, --ray-group, --ray-label and --ray-resource need --ray")
    if wanted.ray_group:
        read_secret(settings.joining)  # one that is made for this job would be nobody else's
    if wanted.ray and settings.engine.device == "cuda":
        raise PaddockError("--ray reserves no GPUs, so it cannot go with --device cuda")
    with RayJob(wanted, settings.for_joiner()) if wanted.ray else contextlib.nullcontext() as ray:
        port = claim_join_port(settings.joining, settings.listen, ray.ip if ray else None)
        if port is None and not settings.has_own_workers:
            raise PaddockError("--workers 0 needs --join-port, so that other hosts can bring some")
        with port.socket if port else contextlib.nullcontext():
            yield Opening(port, ray) if port else None
