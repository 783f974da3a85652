"""The Python clients of a Paddock server's gRPC port. Replies are `paddock.v1` messages."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc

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
from paddock.contract.errors import PaddockError, RequestError
from paddock.controller.security import admin_key
from paddock.proto import inference_pb2 as api
from paddock.proto.inference_pb2_grpc import AdminServiceStub, InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class Security(TypedDict, total=False):
    """Any of the PEM files turns TLS on. `tls` alone trusts the public authorities."""

    api_key: str | None
    admin_key: str | None  # the server's own user needs none, on its host
    tls: bool
    tls_ca: str | os.PathLike[str] | None
    tls_cert: str | os.PathLike[str] | None
    tls_key: str | os.PathLike[str] | None


class _Connection:
    def __init__(self, address: str, library: Any, security: Security) -> None:
        if unknown := security.keys() - Security.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        self._address, key = address, security.get("api_key")
        self._admin_key = security.get("admin_key")
        for kind, one in [("API", key), ("admin", self._admin_key)]:
            if one and not (one.isascii() and one.isprintable()):
                raise PaddockError(f"the {kind} key is not printable ASCII")
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        ca, cert = _read(security.get("tls_ca")), _read(security.get("tls_cert"))
        private = _read(security.get("tls_key")) or cert
        if private and not cert:
            raise PaddockError("a client's private key needs its certificate too")
        if security.get("tls") or ca or cert:
            credentials = grpc.ssl_channel_credentials(ca, private, cert)
            self._channel = library.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = library.insecure_channel(address, _CHANNEL_OPTIONS)

    def _call(self, timeout: float | None) -> dict[str, Any]:
        return {"timeout": timeout, "metadata": self._metadata}

    def _admin_call(self, timeout: float | None) -> dict[str, Any]:
        key = self._admin_key or admin_key.ask_for(self._address)
        return {"timeout": timeout, "metadata": (*self._metadata, ("x-admin-key", key or ""))}

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            message = error.details() or error.code().name
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                message = f"the server at {self._address} is unavailable: {_why_not(message)}"
            trailers: Any = error.trailing_metadata() or ()
            hints = [int(one) // 1000 for key, one in trailers if key == "grpc-retry-pushback-ms"]
            raise RequestError(message, error.code().name, None, *hints[:1]) from None


class Client(_Connection):
    """A prompt is text, a list of {"role", "content"} messages, token ids, or embeddings.

    Failures raise RequestError. `timeout` is a deadline in seconds for the whole call.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, **security: Unpack[Security]) -> None:
        super().__init__(address, grpc, security)
        channel: grpc.Channel = self._channel
        self._stub, self._admin = InferenceServiceStub(channel), AdminServiceStub(channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        with self._translating_errors():
            return self._stub.Generate(generate_request(prompt, options), **self._call(timeout))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[api.GenerateResponse, None, None]:
        """Closing the generator cancels the request."""
        call = self._stub.GenerateStream(generate_request(prompt, options), **self._call(timeout))
        try:
            with self._translating_errors():
                yield from filter(_is_news, call)
        finally:
            call.cancel()

    def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> api.EmbedResponse:
        with self._translating_errors():
            return self._stub.Embed(embed_request(inputs, options), **self._call(timeout))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        with self._translating_errors():
            request = rerank_request(query, documents, options)
            return self._stub.Rerank(request, **self._call(timeout))

    def tokenize(
        self,
        prompt: str | Messages,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **chat: Unpack[ChatOptions],
    ) -> list[int]:
        with self._translating_errors():
            request = api.TokenizeRequest(model=model or "", **prompt_field(prompt, chat))
            return list(self._stub.Tokenize(request, **self._call(timeout)).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        with self._translating_errors():
            request = api.DetokenizeRequest(model=model or "", token_ids=token_ids)
            return self._stub.Detokenize(request, **self._call(timeout)).text

    def models(self, *, timeout: float | None = None) -> list[api.Model]:
        with self._translating_errors():
            return list(
                self._stub.ListModels(api.ListModelsRequest(), **self._call(timeout)).models
            )

    def status(self, *, timeout: float | None = None) -> api.StatusResponse:
        with self._translating_errors():
            return self._stub.Status(api.StatusRequest(), **self._call(timeout))

    def drain(self, worker: int, *, resume: bool = False, timeout: float | None = None) -> None:
        """Moves a worker's streams to the others, or with `resume`, lets it serve again."""
        with self._translating_errors():
            request = api.DrainRequest(worker=worker, resume=resume)
            self._admin.Drain(request, **self._admin_call(timeout))

    def restart(self, *workers: int, timeout: float | None = None) -> None:
        """Replaces these workers' processes, or all, one at a time."""
        with self._translating_errors():
            self._admin.Restart(api.RestartRequest(workers=workers), **self._admin_call(timeout))

    def load(
        self,
        model: str,
        *,
        name: str | None = None,
        settings: Mapping[str, object] | None = None,
        timeout: float | None = None,
    ) -> api.LoadResponse:
        """Adds a model, or rolls it out under a name in use. `settings` are as in a file."""
        with self._translating_errors():
            request = _load_request(model, name, settings)
            return self._admin.Load(request, **self._admin_call(timeout))

    def unload(self, name: str, *, timeout: float | None = None) -> None:
        with self._translating_errors():
            self._admin.Unload(api.UnloadRequest(name=name), **self._admin_call(timeout))

    def reload(self, *, timeout: float | None = None) -> list[str]:
        """Has the server read its settings file again. Returns what has changed."""
        with self._translating_errors():
            reply = self._admin.Reload(api.ReloadRequest(), **self._admin_call(timeout))
            return list(reply.changes)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """Client, for asyncio. Create it in the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **security: Unpack[Security]) -> None:
        super().__init__(address, grpc.aio, security)
        channel: grpc.aio.Channel = self._channel
        self._stub, self._admin = InferenceServiceStub(channel), AdminServiceStub(channel)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        with self._translating_errors():
            return await self._stub.Generate(
                generate_request(prompt, options), **self._call(timeout)
            )

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[api.GenerateResponse, None]:
        call = self._stub.GenerateStream(generate_request(prompt, options), **self._call(timeout))
        try:
            with self._translating_errors():
                async for response in call:
                    if _is_news(response):
                        yield response
        finally:
            call.cancel()

    async def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> api.EmbedResponse:
        with self._translating_errors():
            return await self._stub.Embed(embed_request(inputs, options), **self._call(timeout))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        with self._translating_errors():
            request = rerank_request(query, documents, options)
            return await self._stub.Rerank(request, **self._call(timeout))

    async def tokenize(
        self,
        prompt: str | Messages,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **chat: Unpack[ChatOptions],
    ) -> list[int]:
        with self._translating_errors():
            request = api.TokenizeRequest(model=model or "", **prompt_field(prompt, chat))
            return list((await self._stub.Tokenize(request, **self._call(timeout))).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        with self._translating_errors():
            request = api.DetokenizeRequest(model=model or "", token_ids=token_ids)
            return (await self._stub.Detokenize(request, **self._call(timeout))).text

    async def models(self, *, timeout: float | None = None) -> list[api.Model]:
        with self._translating_errors():
            listed = await self._stub.ListModels(api.ListModelsRequest(), **self._call(timeout))
            return list(listed.models)

    async def status(self, *, timeout: float | None = None) -> api.StatusResponse:
        with self._translating_errors():
            return await self._stub.Status(api.StatusRequest(), **self._call(timeout))

    async def drain(
        self, worker: int, *, resume: bool = False, timeout: float | None = None
    ) -> None:
        with self._translating_errors():
            request = api.DrainRequest(worker=worker, resume=resume)
            await self._admin.Drain(request, **await asyncio.to_thread(self._admin_call, timeout))

    async def restart(self, *workers: int, timeout: float | None = None) -> None:
        with self._translating_errors():
            options = await asyncio.to_thread(self._admin_call, timeout)
            await self._admin.Restart(api.RestartRequest(workers=workers), **options)

    async def load(
        self,
        model: str,
        *,
        name: str | None = None,
        settings: Mapping[str, object] | None = None,
        timeout: float | None = None,
    ) -> api.LoadResponse:
        with self._translating_errors():
            request = _load_request(model, name, settings)
            return await self._admin.Load(request, **self._admin_call(timeout))

    async def unload(self, name: str, *, timeout: float | None = None) -> None:
        with self._translating_errors():
            await self._admin.Unload(api.UnloadRequest(name=name), **self._admin_call(timeout))

    async def reload(self, *, timeout: float | None = None) -> list[str]:
        with self._translating_errors():
            reply = await self._admin.Reload(api.ReloadRequest(), **self._admin_call(timeout))
            return list(reply.changes)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _is_news(response: api.GenerateResponse) -> bool:
    """False for a piece that only keeps the connection open."""
    return any(choice.token_ids or choice.finish_reason for choice in response.choices)


def _read(path: str | os.PathLike[str] | None) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise PaddockError(f"cannot read {path}: {error.strerror}") from None


def _why_not(message: str) -> str:
    if not message.startswith("failed to connect"):
        return message
    cause = message.rpartition("last error: ")[2]
    if any(sign in cause.lower() for sign in ("ssl", "tls", "handshak", "certificate")):
        return f"TLS failed ({cause})"
    if any(sign in cause.lower() for sign in ("socket closed", "reset by peer", "end of")):
        return "it hung up; does it want TLS, or a client certificate?"
    return "nothing answers there; is `paddock serve` running?"


def _load_request(
    model: str, name: str | None, settings: Mapping[str, object] | None
) -> api.LoadRequest:
    texts = {key: str(value) for key, value in (settings or {}).items()}
    return api.LoadRequest(model=model, name=name or "", settings=texts)
