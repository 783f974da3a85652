"""The Python clients of a Paddock server's gRPC port. Replies are `paddock.v1` messages."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack, cast

import grpc

from paddock.errors import RequestError
from paddock.proto import inference_pb2 as api
from paddock.proto.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

Messages = Sequence[Mapping[str, str]]
Prompt = str | Messages | Sequence[int]

_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class Options(TypedDict, total=False):
    """The fields of GenerateRequest. None is the same as leaving one out."""

    model: str | None
    n: int | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None


class Client:
    """A prompt is text, a list of {"role", "content"} messages, or token ids.

    Failures raise RequestError. `timeout` is a deadline in seconds for the whole call.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        with _translating_errors(self._address):
            return self._stub.Generate(_generate_request(prompt, options), timeout=timeout)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[api.GenerateResponse, None, None]:
        """Closing the generator cancels the request."""
        call = self._stub.GenerateStream(_generate_request(prompt, options), timeout=timeout)
        try:
            with _translating_errors(self._address):
                yield from call
        finally:
            call.cancel()

    def tokenize(self, prompt: str | Messages, *, timeout: float | None = None) -> list[int]:
        with _translating_errors(self._address):
            request = api.TokenizeRequest(**_prompt_field(prompt))
            return list(self._stub.Tokenize(request, timeout=timeout).token_ids)

    def models(self, *, timeout: float | None = None) -> list[api.Model]:
        with _translating_errors(self._address):
            return list(self._stub.ListModels(api.ListModelsRequest(), timeout=timeout).models)

    def status(self, *, timeout: float | None = None) -> api.StatusResponse:
        with _translating_errors(self._address):
            return self._stub.Status(api.StatusRequest(), timeout=timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """Client, for asyncio. Create it in the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        with _translating_errors(self._address):
            return await self._stub.Generate(_generate_request(prompt, options), timeout=timeout)

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[api.GenerateResponse, None]:
        call = self._stub.GenerateStream(_generate_request(prompt, options), timeout=timeout)
        try:
            with _translating_errors(self._address):
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def tokenize(self, prompt: str | Messages, *, timeout: float | None = None) -> list[int]:
        with _translating_errors(self._address):
            request = api.TokenizeRequest(**_prompt_field(prompt))
            return list((await self._stub.Tokenize(request, timeout=timeout)).token_ids)

    async def models(self, *, timeout: float | None = None) -> list[api.Model]:
        with _translating_errors(self._address):
            listed = await self._stub.ListModels(api.ListModelsRequest(), timeout=timeout)
            return list(listed.models)

    async def status(self, *, timeout: float | None = None) -> api.StatusResponse:
        with _translating_errors(self._address):
            return await self._stub.Status(api.StatusRequest(), timeout=timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if len(prompt) and isinstance(prompt[0], Mapping):
        return {"chat": {"messages": [dict(message) for message in cast(Messages, prompt)]}}
    return {"token_ids": {"ids": list(prompt)}}


def _generate_request(prompt: Prompt, options: Options) -> api.GenerateRequest:
    fields: dict[str, Any] = dict(options)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    try:
        return api.GenerateRequest(**_prompt_field(prompt), **fields)
    except ValueError as error:
        raise RequestError(f"cannot send this request: {error}") from None


@contextlib.contextmanager
def _translating_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        message = error.details() or error.code().name
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            if message.startswith("failed to connect"):
                message = "nothing answers there; is `paddock serve` running?"
            message = f"the server at {address} is unavailable: {message}"
        raise RequestError(message, error.code().name) from None
