"""The servers that can be loaded. Requests are greedy, and run to their full length."""

import json
import ssl
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp

from paddock.bench.workloads import Task
from paddock.clients.client import AsyncClient
from paddock.clients.connection import Security
from paddock.contract.errors import PaddockError, one_line

# For a server that does not tell: every common model has at least this many tokens.
_SAFE_VOCAB_SIZE = 32000


@dataclass
class Timing:
    sent: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Target(Protocol):
    async def connect(self) -> tuple[str, int]:
        """Returns the model's name and the size of its vocabulary."""

    async def send(self, task: Task, timing: Timing) -> None:
        """Raises PaddockError if the request fails."""

    async def close(self) -> None: ...


def _fields(task: Task, extra: dict[str, Any]) -> dict[str, Any]:
    return {"max_tokens": task.output_tokens, "temperature": 0, "ignore_eos": True} | extra


class GrpcTarget:
    def __init__(
        self,
        address: str,
        model: str | None,
        extra: dict[str, Any],
        security: Security | None = None,
    ) -> None:
        self._client = AsyncClient(address, **security or {})
        self._extra = {"model": model} | extra

    async def connect(self) -> tuple[str, int]:
        offered = await self._client.models(timeout=10)
        model = next((one for one in offered if one.id == self._extra["model"]), offered[0])
        return model.id, model.vocab_size

    async def send(self, task: Task, timing: Timing) -> None:
        async for response in self._client.stream(task.prompt, **_fields(task, self._extra)):
            timing.arrivals.append(time.perf_counter())
            timing.input_tokens = response.usage.prompt_tokens
            timing.output_tokens = response.usage.completion_tokens

    async def close(self) -> None:
        await self._client.close()


class HttpTarget:
    def __init__(
        self,
        url: str,
        model: str | None,
        extra: dict[str, Any],
        api_key: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        url = url if "://" in url else f"http://{url}"
        self._base = url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
        self._model = model
        self._extra = extra
        self._session = aiohttp.ClientSession(
            # A connection for each request: some servers close theirs without saying so.
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls or True),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            read_bufsize=1 << 22,
        )

    async def connect(self) -> tuple[str, int]:
        try:
            async with self._session.get(f"{self._base}/models", raise_for_status=True) as response:
                card = (await response.json(content_type=None))["data"][0]
        except (aiohttp.ClientResponseError, ValueError, LookupError, TypeError) as error:
            if self._model is None:
                raise PaddockError(
                    f"{self._base} lists no models ({one_line(error)}); name one with --model"
                ) from None
            card = {}
        except (aiohttp.ClientError, TimeoutError) as error:
            raise PaddockError(f"cannot reach {self._base}: {one_line(error)}") from None
        self._model = self._model or str(card.get("id"))
        return self._model, card.get("vocab_size", _SAFE_VOCAB_SIZE)

    async def send(self, task: Task, timing: Timing) -> None:
        is_chat = isinstance(task.prompt[0], dict)
        body = {
            "model": self._model,
            "messages" if is_chat else "prompt": task.prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | _fields(task, self._extra)
        url = f"{self._base}/{'chat/' if is_chat else ''}completions"
        try:
            async with self._session.post(url, json=body) as response:
                if response.status != 200:
                    raise PaddockError(f"HTTP {response.status}: {(await response.text())[:300]}")
                await _read_events(response, timing)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise PaddockError(one_line(error)) from None
        if not timing.input_tokens and isinstance(task.prompt[0], int):
            timing.input_tokens = len(task.prompt)

    async def close(self) -> None:
        await self._session.close()


async def _read_events(response: aiohttp.ClientResponse, timing: Timing) -> None:
    finished = False
    async for line in response.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        event = json.loads(line[5:])
        if event.get("error"):
            raise PaddockError(f"in mid-stream: {str(event['error'])[:300]}")
        for choice in event.get("choices") or ():
            finished |= bool(choice.get("finish_reason"))
            # Some servers open or close a stream with an event that carries no token.
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or delta.get("reasoning_content")
            if text or (finished and not timing.arrivals):
                timing.arrivals.append(time.perf_counter())
        if usage := event.get("usage"):
            timing.input_tokens = usage.get("prompt_tokens", 0)
            timing.output_tokens = usage.get("completion_tokens", 0)
    if not finished:
        raise PaddockError("the stream ended before the answer did")
    timing.output_tokens = timing.output_tokens or len(timing.arrivals)
