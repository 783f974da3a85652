"""The engine in the caller's process, with no server. It answers as a server's client would."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Self, TypeVar, Unpack, cast

from paddock.affinity import PlacementError, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.clients.requests import Options, Prompt, generate_request
from paddock.contract.errors import PaddockError, RequestError
from paddock.contract.supervision import ModelAddress
from paddock.controller.api.grpc.messages import to_request, to_response
from paddock.controller.configuration import Listed
from paddock.controller.deploying.adapters import open_adapters
from paddock.controller.footprint import reserve_for
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.requests.request import Request, request_id
from paddock.controller.requests.service import RequestService
from paddock.controller.routing.router import Router
from paddock.controller.routing.worker import Worker
from paddock.controller.served_model import ModelRegistry, ServedModel
from paddock.controller.setting_sources import Given, to_settings
from paddock.controller.settings import ServiceSettings, Settings
from paddock.host.planning import Machine, fetch_weights, plan_host
from paddock.models.files.handover import Handover
from paddock.models.opening import preview_models
from paddock.proto import inference_pb2 as api
from paddock.worker.loading import load_engine

_Result = TypeVar("_Result")

_SETTINGS = (
    *("revision", "cores", "cpuset", "device", "backend", "weights", "instruction_set"),
    *("block_size", "kv_cache_dtype", "kv_cache_size", "max_model_len", "max_num_seqs"),
    *("max_num_batched_tokens", "enable_prefix_caching", "max_output_tokens"),
    "max_thinking_tokens",
    *("max_image_edge", "max_image_megapixels"),
    *("prompt_lookup", "draft_head", "draft_model", "max_draft_tokens"),
    *("chat_template", "chat_template_kwargs"),
    *("tool_call_parser", "reasoning_parser", "memory", "tensor_parallel_size"),
    *("lora_modules", "base_model", "max_loras", "cache_dir", "cache_dir_size"),
)
_OWN = frozenset(_SETTINGS)


# The caller is the only client, so nothing is refused for being too much.
_UNLIMITED = 1 << 62


@dataclass
class _Open:
    """A request that has not been handed out to its end. Its task does a server's handler's job."""

    is_streamed: bool
    task: asyncio.Task[None] = field(init=False)
    unread: list[api.GenerateResponse] = field(default_factory=list)


class Engine:
    """`settings` are those of `paddock serve` that concern one worker, such as `weights="int8"`.

    It computes on pinned threads of its own. The caller's thread is left as it was, and Ctrl-C
    interrupts the wait for a step, never the step. Use it from one thread at a time.
    """

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        listed = open_adapters(Listed(_to_settings(model, settings), _OWN), lambda _: None)
        chosen, names, self._claims = listed.settings, listed.settings.models, Claims()
        models = preview_models(names.model, names.revision, names.draft_model, chosen.engine.sees)
        engine = listed.engine_for(models[0])
        try:
            wishes = chosen.placement.wishes(chosen.engine.device)
            wishes = replace(wishes, workers=1, gpus=wishes.gpus[:1])
            machine = Machine(read_topology(), read_limits(), wishes, self._claims)
            reserve = reserve_for(chosen.service, models[0].config.vocab_size)
            models = fetch_weights(names.listed, models, engine, machine, reserve)
            plan = plan_host(models, engine, machine._replace(limits=read_limits()), reserve)
        except PlacementError as error:
            raise PaddockError(str(error)) from None
        [placement], self.max_model_len = plan.plan.workers, plan.context
        config, metrics = plan.config_for(placement), Metrics()
        self._router = Router(metrics, max_queued=_UNLIMITED)
        self._router.workers.append(worker := Worker(0, placement, config, plan.footprint.specs[0]))
        worker.state = "ready"
        own = listed.adapters.get(chosen.name)
        served = ServedModel(names.model, models[0], config, chosen.requests, self._router, own)
        served.offer(served.with_adapters(listed.adapters))

        self._open: dict[str, _Open] = {}
        self._thread: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "paddock")
        handovers = list(map(Handover, models))
        addresses = [ModelAddress(one.address, one.digest) for one in handovers]
        self._core = self._thread.submit(load_engine, config, addresses, placement).result()
        self._loop = asyncio.new_event_loop()
        self._service = self._call(_make_service, served, metrics)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], **options: Unpack[Options]
    ) -> list[api.GenerateResponse]:
        """Answers all in one batch. With several prompts, `images` has an entry for each."""
        is_one = _is_one(prompts)
        listed = [cast(Prompt, prompts)] if is_one else list(cast(Sequence[Prompt], prompts))
        images: Any = options.pop("images", None)
        each = [images] * len(listed) if is_one or images is None else images
        if not isinstance(each, list | tuple) or len(each) != len(listed):
            raise RequestError(
                "images must be a list with an entry for each prompt", field="images"
            )
        names = [request_id() for _ in listed]
        try:
            for name, prompt, own in zip(names, listed, each, strict=True):
                self._add(name, prompt, options | {"images": own}, is_streamed=False)
            requests = [self._open[name] for name in names]
            for request in requests:
                while not request.task.done():
                    self._call(self._step)
                request.task.result()
            return [request.unread[0] for request in requests]
        finally:
            if self._thread:
                self._call(self._abort, names)

    def add_request(self, prompt: Prompt, **options: Unpack[Options]) -> str:
        """Returns the id that its responses from `step` will have."""
        self._add(name := request_id(), prompt, options, is_streamed=True)
        return name

    def step(self) -> list[api.GenerateResponse]:
        """Runs one step, and returns a response for each request that gained something in it.

        A request's last has `usage`. If one fails, this raises once, and the others go on.
        """
        if self._open:
            self._call(self._step)
        streamed = {name: one for name, one in self._open.items() if one.is_streamed}
        for name, request in streamed.items():
            if request.task.done() and isinstance(error := request.task.exception(), RequestError):
                del self._open[name]
                raise RequestError(f"request {name}: {error}", error.code)
        responses = []
        for name, request in streamed.items():
            responses += request.unread
            request.unread.clear()
            if request.task.done():
                self._open.pop(name).task.result()
        return responses

    def has_unfinished_requests(self) -> bool:
        return any(request.is_streamed for request in self._open.values())

    def abort(self, request_id: str) -> None:
        """An id that is unknown, or has finished, is ignored."""
        if request_id in self._open:
            self._call(self._abort, [request_id])

    def close(self) -> None:
        """Frees the model's memory and its cores."""
        if self._thread:
            self._call(self._abort, list(self._open))
            self._core.close()
            self._thread.shutdown()
            self._thread = None
            self._loop.close()
            del self._core, self._service
            self._claims.hold(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, work: Callable[..., Coroutine[None, None, _Result]], *arguments: Any
    ) -> _Result:
        """The event loop runs only while the caller waits, and on the engine's thread."""
        if self._thread is None:
            raise PaddockError("the engine is closed")
        return self._thread.submit(self._loop.run_until_complete, work(*arguments)).result()

    def _add(self, name: str, prompt: Prompt, options: Options, is_streamed: bool) -> None:
        request = to_request(generate_request(prompt, options))
        if any(image.remote_url is not None for image in request.images):
            raise RequestError("only a server fetches URLs; give the file itself", field="messages")
        self._call(self._start, name, request, _Open(is_streamed))

    async def _start(self, name: str, request: Request, added: _Open) -> None:
        """Raises if the request is refused."""
        accepted = self._loop.create_future()

        async def handle() -> None:
            with (
                self._service.calls.opening("Engine", {"x-request-id": name}, is_probe=False),
                await self._service.generate(request, "message") as generation,
            ):
                accepted.set_result(None)
                if not added.is_streamed:
                    added.unread.append(to_response(generation, await generation.whole()))
                while not generation.is_finished:
                    for delta in (deltas := await generation.read()):
                        generation.count(delta)
                    added.unread.append(to_response(generation, deltas))

        added.task = asyncio.create_task(handle())
        await asyncio.wait([accepted, added.task], return_when="FIRST_COMPLETED")
        if not accepted.done():
            added.task.result()
        self._open[name] = added

    async def _step(self) -> None:
        [worker] = self._router.workers
        self._core.take(worker.take_work())
        self._router.take_step(worker, self._core.step())
        await asyncio.sleep(0)  # the requests' tasks read what they have gained

    async def _abort(self, names: list[str]) -> None:
        tasks = [self._open.pop(name).task for name in names if name in self._open]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._core.take(self._router.workers[0].take_work())


async def _make_service(model: ServedModel, metrics: Metrics) -> RequestService:
    limits = ServiceSettings(request_memory=_UNLIMITED, stream_keep_alive=0)
    return RequestService(ModelRegistry(model), limits, metrics)


def _to_settings(model: str | PathLike[str], values: Mapping[str, Any]) -> Settings:
    if unknown := sorted(values.keys() - _SETTINGS):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")

    def as_text(value: Any) -> str:
        if isinstance(value, list | tuple | set | frozenset | range):
            return ",".join(map(str, value))
        return json.dumps(value, default=str) if isinstance(value, Mapping) else str(value)

    # Nobody is waiting on a stream, so prompts need not be cut short for one.
    values = {**values, "model": model, "target_token_gap": 0}
    given = {name: Given(as_text(one), name) for name, one in values.items() if one is not None}
    return to_settings(given)


def _is_one(prompts: Any) -> bool:
    """Text, messages, token ids or embeddings, as against a list of those."""
    if isinstance(prompts, str) or hasattr(prompts, "ndim"):
        return True
    return bool(prompts) and (isinstance(prompts[0], Mapping) or not hasattr(prompts[0], "__len__"))
