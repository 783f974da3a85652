"""Turns a request into jobs for its model's router, or refuses it. Every door leads here."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

from paddock.contract.errors import RequestError
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.metrics.request_log import RequestLog
from paddock.controller.requests.call import current_call, shutting_down
from paddock.controller.requests.calls import Calls
from paddock.controller.requests.inputs.inserts import FilledPrompt
from paddock.controller.requests.inputs.processor import JOB_BYTES, choose_seed, size_of
from paddock.controller.requests.inputs.prompt_embeddings import PromptEmbeddings
from paddock.controller.requests.lanes import INLINE_SIZE, Lanes
from paddock.controller.requests.outputs.generation import Generation
from paddock.controller.requests.outputs.logprobs import bytes_per_score
from paddock.controller.requests.outputs.pooling import Pooling, PoolingJob
from paddock.controller.requests.outputs.running import timed_out
from paddock.controller.requests.request import (
    BaseRequest,
    Passage,
    PoolingRequest,
    Prompt,
    Request,
    images_of,
)
from paddock.controller.served_model import ModelRegistry, ServedModel
from paddock.controller.settings import ServiceSettings
from paddock.limits.budget import keep
from paddock.text.conversation import Conversation
from paddock.text.detokenizer import decode_in_parts
from paddock.text.windows import TooManyTokens

# What a front end holds of an answer: a delta or all of it, and perhaps that in protobuf too.
Holds = Literal["delta", "whole", "messages", "message"]

# In bytes. A request's task and timers; a token's id and text; an entry of a protobuf reply.
_REQUEST_BYTES, _TOKEN_BYTES, _ENTRY_BYTES = 16 << 10, 48, 160
# In a lane's sizes.
_JOB_WORK, _MESSAGE_WORK = 30, 30
_GRAMMAR_THREADS = 4


class RequestService:
    """Its methods are for the task of an open call."""

    def __init__(self, models: ModelRegistry, settings: ServiceSettings, metrics: Metrics) -> None:
        self.models, self.settings = models, settings
        self.calls = Calls(
            settings, metrics, lambda: sum(len(one.router.workers) for one in models)
        )
        self.lanes = Lanes()
        self.request_log = RequestLog(settings, metrics)
        # Not a lane's, since a grammar's size says little about its time.
        self._compiler = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammars")

    async def tokenize(
        self, model: ServedModel, prompt: Prompt, add_special_tokens: bool = True
    ) -> list[int]:
        inputs = model.inputs
        read = await inputs.images.read(images_of(prompt), self._tenant())
        work = _work(prompt)
        return await self.lanes.run(
            work, lambda: inputs.encode(prompt, add_special_tokens, read)[0]
        )

    async def detokenize(self, model: ServedModel, tokens: Sequence[int]) -> str:
        def work() -> str:
            model.inputs.check_tokens(tokens, "tokens")
            parts = []
            for part in decode_in_parts(model.tokenizer.vocabulary, tokens):
                keep(8 * len(part))
                parts.append(part)
            return "".join(parts)

        return await self.lanes.run(len(tokens), work)

    async def generate(self, request: Request, holds: Holds) -> Generation:
        """The caller must enter the generation at once."""
        model = await self.models.take(request.model, "generate")
        resumed = sum(map(len, request.resume.token_ids)) if request.resume else 0
        if request.resume and request.resume.digest not in ("", model.digest) and model.digest:
            cause = f"{model.name!r} is not the version that began this answer; ask anew"
            raise RequestError(cause, "FAILED_PRECONDITION", "resume")
        inputs, seed, tenant, grammar = model.inputs, choose_seed(request), self._tenant(), ""
        async with self._admitting(model, request, request.choices):
            read = await inputs.images.read(request.images, tenant)
            prompts = await self.lanes.run(
                sum(map(_work, request.prompts)) + len(request.logit_bias),
                lambda: inputs.prepare(request, seed, read, tenant),
                request.priority,
            )
            if request.has_grammar:
                run = contextvars.copy_context().run
                compiled = self._compiler.submit(run, inputs.grammar, request, prompts[0])
                grammar = await asyncio.wrap_future(compiled)
            choices = await self.lanes.run(
                _JOB_WORK * request.choices + 4 * resumed,
                lambda: inputs.choices(request, prompts, grammar),
                request.priority,
            )
        if (top := request.prompt_logprobs) is not None:
            # The worker's message holds them too, as bytes and parsed.
            copies = {"message": request.n, "messages": 1}.get(holds, 0)
            each = 3 * bytes_per_score(top) + copies * (1 + top) * _ENTRY_BYTES
            keep(each * sum(len(prompt.tokens) for prompt in prompts))
        own = self.settings.stream_keep_alive, _token_bytes(request, holds)
        return Generation(model, request, seed, choices, *own, self.request_log.note)

    async def pool(
        self, model: ServedModel, request: PoolingRequest, holds: Holds
    ) -> tuple[Pooling, list[Sequence[float]]]:
        """Returns a vector for each of its inputs."""
        tenant, count = self._tenant(), len(request.inputs)

        def job(passage: Passage) -> PoolingJob:
            keep(
                JOB_BYTES + model.checkpoint.config.hidden_size * (20 if holds == "message" else 4)
            )
            try:
                prompt = FilledPrompt(passage.encode())
            except TooManyTokens:
                cause = f"an input has {passage.characters} characters, far more"
                raise model.inputs.too_long(cause) from None
            if (task := request.task).kind == "logits":
                task = replace(task, second_text=model.tokenizer.second_text(prompt.tokens))
            made = PoolingJob(*model.inputs.engine_request(request, prompt, task, tenant))
            made.adapter = model.inputs.adapter
            return made

        async with self._admitting(model, request, count):
            jobs = await self.lanes.run(
                sum(one.characters + _JOB_WORK for one in request.inputs),
                lambda: list(map(job, request.inputs)),
                request.priority,
            )
        with Pooling(model, request, jobs, 1, self.request_log.note) as pooling:
            return pooling, await pooling.vectors()

    @contextlib.asynccontextmanager
    async def _admitting(
        self, model: ServedModel, request: BaseRequest, jobs: int
    ) -> AsyncIterator[None]:
        """While a request is prepared, it counts against the queue and its timeout runs."""
        if (call := current_call.get()).is_late:
            raise shutting_down()
        traffic = model.traffic
        on_their_way = traffic.requests_preparing if jobs == 1 else traffic.jobs_preparing
        model.router.check_room(request.priority, jobs, on_their_way, call.account)
        call.account.admit()
        keep(_REQUEST_BYTES)
        traffic.requests_preparing += 1
        traffic.jobs_preparing += jobs
        left = request.timeout and call.arrived + request.timeout - time.monotonic()
        try:
            async with asyncio.timeout(left):
                yield
        except TimeoutError:
            raise timed_out(request.timeout or 0) from None
        finally:
            traffic.requests_preparing -= 1
            traffic.jobs_preparing -= jobs

    def _tenant(self) -> bytes:
        return b"" if self.settings.share_prefix_cache else current_call.get().client


def _token_bytes(request: Request, holds: Holds) -> int:
    if holds in ("delta", "messages"):
        return _TOKEN_BYTES // 3
    if (top := request.logprobs) is None:
        return _TOKEN_BYTES * (2 if holds == "message" else 1)
    return _TOKEN_BYTES + bytes_per_score(top) + (holds == "message") * (1 + top) * _ENTRY_BYTES


def _work(prompt: Prompt) -> int:
    if isinstance(prompt, PromptEmbeddings):
        return len(prompt.data) // 16
    turns = len(prompt.messages) if isinstance(prompt, Conversation) else 1
    return size_of(prompt) + _MESSAGE_WORK * turns + INLINE_SIZE * len(images_of(prompt))
