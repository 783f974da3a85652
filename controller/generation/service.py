"""Turns a request into work for the fleet, or refuses it."""

import asyncio
import itertools
import secrets
import sys

from paddock.checkpoint.generation_defaults import read_generation_defaults
from paddock.controller.deployment import Deployment
from paddock.controller.fleet.router import Router
from paddock.controller.generation.choice import Choice
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.request import Conversation, Prompt, Request
from paddock.controller.metrics import Metrics
from paddock.errors import RequestError
from paddock.proto import worker_pb2 as pb
from paddock.text.detokenizer import Detokenizer
from paddock.text.tokenizer import Tokenizer

# Up to here, tokenizing takes less time than handing it to a thread would add.
_INLINE_CHARACTERS = 1000


class GenerationService:
    def __init__(self, deployment: Deployment, router: Router, metrics: Metrics) -> None:
        self.model_name = deployment.model_name
        self.max_model_len = deployment.max_model_len
        self.vocab_size = deployment.checkpoint.config.vocab_size
        self.tokenizer = Tokenizer(deployment.checkpoint.folder)
        self.defaults = read_generation_defaults(deployment.checkpoint.folder)
        self._end_tokens = [*self.defaults.end_tokens]
        if self.tokenizer.end_token is not None:
            self._end_tokens.append(self.tokenizer.end_token)
        self._router = router
        self._metrics = metrics
        self._ids = itertools.count(1)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise RequestError(
                f"the model {name[:200]!r} is not served here; this server has {self.model_name!r}",
                "NOT_FOUND",
                "model",
            )

    async def tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        if _characters(prompt) <= _INLINE_CHARACTERS:
            return self._encode(prompt)
        return await asyncio.to_thread(self._encode, prompt)

    async def prepare(self, request: Request) -> Generation:
        self.check_model(request.model)
        prompts = [await self._checked_tokens(prompt) for prompt in request.prompts]
        # -1 asks for a random seed, as in vLLM. Ours fit a double, for JavaScript clients.
        seed = secrets.randbits(48) if request.seed is None or request.seed == -1 else request.seed
        generation = Generation(request, prompts, seed, self._router, self._metrics)
        vocabulary = self.tokenizer.vocabulary
        for prompt, tokens in zip(request.prompts, prompts, strict=True):
            continued = () if isinstance(prompt, Conversation) else tokens
            for choice in range(request.n):
                generation.choices.append(
                    Choice(
                        len(generation.choices),
                        self._worker_request(request, tokens, seed, choice),
                        vocabulary,
                        Detokenizer(vocabulary, after=continued),
                        request.stop,
                        generation.deliver,
                    )
                )
        return generation

    def _encode(self, prompt: str | Conversation) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        return self.tokenizer.encode_chat(prompt.messages)

    async def _checked_tokens(self, prompt: Prompt) -> list[int]:
        limit = self.max_model_len
        if not isinstance(prompt, list):
            characters = _characters(prompt)
            if characters > limit and characters > limit * self.tokenizer.longest_token:
                raise self._too_long(f"the prompt has {characters} characters, far more")
        tokens = await self.tokenize(prompt)
        if len(tokens) > limit:
            raise self._too_long(f"the prompt has {len(tokens)} tokens")
        if not tokens:
            raise RequestError("the prompt is empty", field="prompt")
        if stray := [token for token in tokens if not 0 <= token < self.vocab_size]:
            raise RequestError(
                f"the token id {str(stray[0])[:40]} is outside the vocabulary, "
                f"which is 0 to {self.vocab_size - 1}",
                field="prompt",
            )
        return tokens

    def _too_long(self, cause: str) -> RequestError:
        return RequestError(
            f"this model's maximum context length is {self.max_model_len} tokens, but {cause}",
            "OUT_OF_RANGE",
            "prompt",
        )

    def _max_tokens(self, request: Request, prompt_length: int) -> int:
        room = self.max_model_len - prompt_length
        if request.max_tokens is None:
            if not room:
                raise self._too_long(f"the prompt has {prompt_length}, leaving none for an answer")
            return min(room, self.defaults.max_tokens or request.default_max_tokens or room)
        if request.max_tokens > room:
            raise self._too_long(
                f"the prompt has {prompt_length} and max_tokens asks for {request.max_tokens} more"
            )
        return request.max_tokens

    def _worker_request(
        self, request: Request, prompt: list[int], seed: int, choice: int
    ) -> pb.Request:
        defaults = self.defaults
        top_k = defaults.top_k if request.top_k is None else request.top_k
        top_p = defaults.top_p if request.top_p is None else request.top_p
        return pb.Request(
            id=next(self._ids),
            prompt=prompt,
            max_tokens=self._max_tokens(request, len(prompt)),
            stop_tokens=() if request.ignore_eos else self._end_tokens,
            sampling=pb.Sampling(
                temperature=(
                    defaults.temperature if request.temperature is None else request.temperature
                ),
                top_k=top_k if 0 < top_k < self.vocab_size else 0,
                top_p=top_p or sys.float_info.min,  # 0 keeps the likeliest token alone
                seed=seed - 2**64 if seed >= 2**63 else seed,
                choice=choice,
            ),
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
        )


def _characters(prompt: str | Conversation) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(len(text) for message in prompt.messages for text in message.values())
