"""The Python clients of a Paddock server's gRPC port. Replies are `paddock.v1` messages."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self, Unpack, cast

import grpc
from google.protobuf.message import Message

from paddock.clients.connection import Connection, Security
from paddock.clients.failover import Attempts, Rota, Transcript
from paddock.clients.requests import (
    ChatOptions,
    EmbedOptions,
    Messages,
    Options,
    Prompt,
    RerankOptions,
    embed_request,
    generate_request,
    prompt_field,
    rerank_request,
)
from paddock.contract.errors import PaddockError
from paddock.proto import inference_pb2 as api

DEFAULT_ADDRESS = "127.0.0.1:50051"


class _Controllers:
    def __init__(self, address: str | Sequence[str], library: Any, security: Security) -> None:
        retries = not isinstance(address, str)
        if not (addresses := [address] if isinstance(address, str) else address):
            raise PaddockError("the list of addresses is empty")
        self._connections = [Connection(one, library, security, retries) for one in addresses]
        self._rota = Rota(len(addresses), retries)

    def _attempts(self, method: str, timeout: float | None) -> Attempts:
        names_workers = method == "Status" or self._connections[0].is_admin(method)
        return Attempts(self._rota, timeout, spreads=not names_workers)


class Client(_Controllers):
    """A prompt is text, a list of {"role", "content"} messages, token ids, or embeddings.

    Failures raise RequestError. `timeout` is a deadline in seconds for the whole call.

    Given a list of addresses, even of one, it takes turns among them. A call that loses its
    controller goes on through another, and a stream does so from where it was.
    """

    def __init__(
        self, address: str | Sequence[str] = DEFAULT_ADDRESS, **security: Unpack[Security]
    ) -> None:
        super().__init__(address, grpc, security)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        return cast(
            api.GenerateResponse, self._ask("Generate", generate_request(prompt, options), timeout)
        )

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[api.GenerateResponse, None, None]:
        """Closing the generator cancels the request."""
        attempts = Attempts(self._rota, timeout)
        transcript = Transcript(generate_request(prompt, options))
        while True:
            index, pause = attempts.next()
            time.sleep(pause)
            connection = self._connections[index]
            call = connection.call("GenerateStream", transcript.request, attempts.timeout)
            try:
                for response in call:
                    if transcript.add(response):
                        attempts.note_progress()
                        yield response
                return
            except grpc.RpcError as error:
                if transcript.is_complete:
                    return
                attempts.forgive(connection.translate(error))
            finally:
                call.cancel()

    def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> api.EmbedResponse:
        return cast(api.EmbedResponse, self._ask("Embed", embed_request(inputs, options), timeout))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        request = rerank_request(query, documents, options)
        return cast(api.RerankResponse, self._ask("Rerank", request, timeout))

    def tokenize(
        self,
        prompt: str | Messages,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **chat: Unpack[ChatOptions],
    ) -> list[int]:
        request = api.TokenizeRequest(model=model or "", **prompt_field(prompt, chat))
        return list(self._ask("Tokenize", request, timeout).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        request = api.DetokenizeRequest(model=model or "", token_ids=token_ids)
        return cast(str, self._ask("Detokenize", request, timeout).text)

    def models(self, *, timeout: float | None = None) -> list[api.Model]:
        return list(self._ask("ListModels", api.ListModelsRequest(), timeout).models)

    def status(self, *, timeout: float | None = None) -> api.StatusResponse:
        return cast(api.StatusResponse, self._ask("Status", api.StatusRequest(), timeout))

    def drain(self, worker: int, *, resume: bool = False, timeout: float | None = None) -> None:
        """Moves a worker's streams to the others, or with `resume`, lets it serve again."""
        self._ask("Drain", api.DrainRequest(worker=worker, resume=resume), timeout)

    def restart(self, *workers: int, timeout: float | None = None) -> None:
        """Replaces these workers' processes, or all, one at a time."""
        self._ask("Restart", api.RestartRequest(workers=workers), timeout)

    def load(
        self,
        model: str,
        *,
        name: str | None = None,
        settings: Mapping[str, object] | None = None,
        timeout: float | None = None,
    ) -> api.LoadResponse:
        """Adds a model, or rolls it out under a name in use. `settings` are as in a file."""
        request = _load_request(model, name, settings)
        return cast(api.LoadResponse, self._ask("Load", request, timeout))

    def unload(self, name: str, *, timeout: float | None = None) -> None:
        self._ask("Unload", api.UnloadRequest(name=name), timeout)

    def reload(self, *, timeout: float | None = None) -> list[str]:
        """Has the server read its settings file again. Returns what has changed."""
        reply = self._ask("Reload", api.ReloadRequest(), timeout)
        return list(reply.changes)

    def close(self) -> None:
        for connection in self._connections:
            connection.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, request: Message, timeout: float | None) -> Any:
        attempts = self._attempts(method, timeout)
        while True:
            index, pause = attempts.next()
            time.sleep(pause)
            connection = self._connections[index]
            key = connection.find_admin_key() if connection.is_admin(method) else None
            try:
                return connection.call(method, request, attempts.timeout, key)
            except grpc.RpcError as error:
                attempts.forgive(connection.translate(error))


class AsyncClient(_Controllers):
    """Client, for asyncio. Create it in the event loop that will use it."""

    def __init__(
        self, address: str | Sequence[str] = DEFAULT_ADDRESS, **security: Unpack[Security]
    ) -> None:
        super().__init__(address, grpc.aio, security)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        return cast(
            api.GenerateResponse,
            await self._ask("Generate", generate_request(prompt, options), timeout),
        )

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[api.GenerateResponse, None]:
        attempts = Attempts(self._rota, timeout)
        transcript = Transcript(generate_request(prompt, options))
        while True:
            index, pause = attempts.next()
            await asyncio.sleep(pause)
            connection = self._connections[index]
            call = connection.call("GenerateStream", transcript.request, attempts.timeout)
            try:
                async for response in call:
                    if transcript.add(response):
                        attempts.note_progress()
                        yield response
                return
            except grpc.RpcError as error:
                if transcript.is_complete:
                    return
                attempts.forgive(connection.translate(error))
            finally:
                call.cancel()

    async def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> api.EmbedResponse:
        return cast(
            api.EmbedResponse, await self._ask("Embed", embed_request(inputs, options), timeout)
        )

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        request = rerank_request(query, documents, options)
        return cast(api.RerankResponse, await self._ask("Rerank", request, timeout))

    async def tokenize(
        self,
        prompt: str | Messages,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **chat: Unpack[ChatOptions],
    ) -> list[int]:
        request = api.TokenizeRequest(model=model or "", **prompt_field(prompt, chat))
        return list((await self._ask("Tokenize", request, timeout)).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        request = api.DetokenizeRequest(model=model or "", token_ids=token_ids)
        return cast(str, (await self._ask("Detokenize", request, timeout)).text)

    async def models(self, *, timeout: float | None = None) -> list[api.Model]:
        listed = await self._ask("ListModels", api.ListModelsRequest(), timeout)
        return list(listed.models)

    async def status(self, *, timeout: float | None = None) -> api.StatusResponse:
        return cast(api.StatusResponse, await self._ask("Status", api.StatusRequest(), timeout))

    async def drain(
        self, worker: int, *, resume: bool = False, timeout: float | None = None
    ) -> None:
        await self._ask("Drain", api.DrainRequest(worker=worker, resume=resume), timeout)

    async def restart(self, *workers: int, timeout: float | None = None) -> None:
        await self._ask("Restart", api.RestartRequest(workers=workers), timeout)

    async def load(
        self,
        model: str,
        *,
        name: str | None = None,
        settings: Mapping[str, object] | None = None,
        timeout: float | None = None,
    ) -> api.LoadResponse:
        request = _load_request(model, name, settings)
        return cast(api.LoadResponse, await self._ask("Load", request, timeout))

    async def unload(self, name: str, *, timeout: float | None = None) -> None:
        await self._ask("Unload", api.UnloadRequest(name=name), timeout)

    async def reload(self, *, timeout: float | None = None) -> list[str]:
        reply = await self._ask("Reload", api.ReloadRequest(), timeout)
        return list(reply.changes)

    async def close(self) -> None:
        for connection in self._connections:
            await connection.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(self, method: str, request: Message, timeout: float | None) -> Any:
        attempts = self._attempts(method, timeout)
        while True:
            index, pause = attempts.next()
            await asyncio.sleep(pause)
            connection = self._connections[index]
            is_admin = connection.is_admin(method)
            key = await asyncio.to_thread(connection.find_admin_key) if is_admin else None
            try:
                return await connection.call(method, request, attempts.timeout, key)
            except grpc.RpcError as error:
                attempts.forgive(connection.translate(error))


def _load_request(
    model: str, name: str | None, settings: Mapping[str, object] | None
) -> api.LoadRequest:
    texts = {key: str(value) for key, value in (settings or {}).items()}
    return api.LoadRequest(model=model, name=name or "", settings=texts)
