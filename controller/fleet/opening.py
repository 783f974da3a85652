"""What a server adds in order to take other hosts: a join port, and perhaps a Ray job."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

from paddock.contract.errors import PaddockError
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.fleet.join_port import JoinPort, claim_join_port
from paddock.controller.fleet.join_service import JoinService
from paddock.controller.settings import Settings
from paddock.host.joining.identity import identify
from paddock.host.planning import HostPlan
from paddock.host.ray.job import RayJob
from paddock.host.settings import ModelSettings
from paddock.proto import join_pb2 as join


class Opening(NamedTuple):
    port: JoinPort
    ray: RayJob | None

    @contextlib.asynccontextmanager
    async def receiving(
        self, names: ModelSettings, plan: HostPlan, fleet: Fleet, say: Callable[[str], None]
    ) -> AsyncIterator[None]:
        """With Ray, it is entered once the nodes that are there have their workers."""
        named = [(names.model, names.revision), (names.draft_model or "", None)]
        models = [identify(*name, model) for name, model in zip(named, plan.models, strict=False)]
        terms = join.Terms(models=models, config=join.EngineConfig(**vars(plan.config)))
        join_service = JoinService(self.port, terms, fleet, plan.models[0].content.adopt)
        async with join_service.running():
            say(f"Hosts join at {self.port.invitation.address}")
            if self.ray:
                join_service.logs_refusals = False  # starting Ray tells of each node that fails
                await self.ray.start(
                    self.port.invitation,
                    lambda: {host.name for host in join_service.hosts if host.is_ready},
                )
            join_service.logs_refusals = True
            yield


@contextlib.contextmanager
def opening_to_hosts(settings: Settings) -> Iterator[Opening | None]:
    wanted = settings.ray
    if not wanted.ray and (wanted.ray_cpus or wanted.ray_label or wanted.ray_resource):
        raise PaddockError("--ray-cpus, --ray-label and --ray-resource need --ray")
    if wanted.ray and settings.engine.device == "cuda":
        raise PaddockError("--ray reserves no GPUs, so it cannot go with --device cuda")
    with RayJob(wanted, settings.for_joiner()) if wanted.ray else contextlib.nullcontext() as ray:
        port = claim_join_port(settings.joining, settings.listen, ray.ip if ray else None)
        if port is None and not settings.has_own_workers:
            raise PaddockError("--workers 0 needs --join-port, so that other hosts can bring some")
        with port.socket if port else contextlib.nullcontext():
            yield Opening(port, ray) if port else None
