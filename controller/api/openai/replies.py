"""A generation's deltas in the shapes of OpenAI's replies."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from json.encoder import encode_basestring_ascii

from paddock.contract.errors import RequestError
from paddock.controller.api.http.errors import openai_error
from paddock.controller.api.http.json_writer import Items, Text
from paddock.controller.api.http.responses import Events, Json, Reply, event
from paddock.controller.api.openai.requests import ChatBody, OpenAiBody
from paddock.controller.api.openai.tools import CustomInput
from paddock.controller.requests.outputs.generation import Generation
from paddock.controller.requests.outputs.logprobs import ScoredToken, Scores
from paddock.controller.requests.request import Delta
from paddock.text.answers.parts import Call
from paddock.text.detokenizer import Detokenizer

# JSON has no infinity. This is what OpenAI sends for an impossible token.
_LOWEST_LOGPROB = -9999.0
_DONE = "data: [DONE]\n\n"
# Entries with alternatives, and plain values, that are written at once.
_ENTRIES, _VALUES = 16, 1024


class _OpenAiReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, body: OpenAiBody) -> None:
        self.counts_as_it_goes = body.stream_options.continuous_usage_stats
        self._generation = generation
        self._body = body
        self._vocabulary = generation.model.tokenizer.vocabulary
        self._wants_logprobs = generation.request.logprobs is not None
        had = enumerate(body.resume.token_ids if body.resume else ())
        self._begun = {index for index, tokens in had if tokens}
        self._echoed = dict.fromkeys(self._begun, 0)
        # For each choice, what stands before and after the text in a chunk that has nothing else.
        self._frames: dict[int, tuple[str, str]] = {}
        self._envelope = {
            "id": f"{self.id_prefix}-{generation.id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": generation.model.name,
            "seed": generation.seed,
            "system_fingerprint": generation.model.digest,
        }

    def whole(self, deltas: list[Delta]) -> Json:
        choices = Items(self._choice(delta, streamed=False) for delta in deltas)
        return (
            self._envelope
            | {"object": self.whole_object, "choices": choices}
            | self._usage()
            | self._timings()
        )

    def opening(self) -> Events:
        return ()

    def events(self, delta: Delta) -> Events:
        frame = self._frames.get(delta.index)
        if frame and not (delta.finish or delta.reasoning or delta.calls):
            return frame[0], encode_basestring_ascii(delta.text), frame[1]
        chunk = self._chunk(delta)
        is_plain = not (self._wants_logprobs or self._body.return_token_ids)
        if is_plain and not (frame or self.counts_as_it_goes):
            before, _, after = "".join(self._chunk(Delta(delta.index))).rpartition('""')
            self._frames[delta.index] = before, after
        return chunk

    def keep_alive(self) -> Events:
        return self._chunk(self._generation.empty_delta())

    def closing(self) -> Events:
        if not self._body.stream_options.include_usage:
            return [_DONE]
        return [*event(self._envelope | {"choices": []} | self._usage() | self._timings()), _DONE]

    def failure(self, error: RequestError) -> Events:
        return [*event(openai_error(error)), _DONE]

    def _chunk(self, delta: Delta) -> Events:
        usage = self._usage() if self.counts_as_it_goes else {}
        if delta.finish and self._generation.is_finished:
            usage |= self._timings()
        return event(self._envelope | {"choices": [self._choice(delta, streamed=True)]} | usage)

    def _usage(self) -> Json:
        prompt, completion, cached = self._generation.usage
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {"usage": usage}

    def _timings(self) -> Json:
        return {"timings": self._generation.timings._asdict()}

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        ending: Json = {"finish_reason": delta.finish}
        if self._body.return_token_ids:
            ending["token_ids"] = Items(delta.token_ids, _VALUES)
        if delta.finish:
            ending["stop_reason"] = delta.stop_reason
        return {"index": delta.index, **self._content(delta, streamed), **ending}

    @abstractmethod
    def _content(self, delta: Delta, streamed: bool) -> Json: ...


class ChatReply(_OpenAiReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, body: ChatBody) -> None:
        super().__init__(generation, body)
        self._shapes, self._calls_one_function = body.tool_set.shapes, body.calls_one_function
        self._custom_inputs: dict[tuple[int, int], CustomInput] = {}

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        choice = super()._choice(delta, streamed)
        is_call = self._calls_one_function and delta.finish == "tool_calls"
        return choice | {"finish_reason": "function_call"} if is_call else choice

    def _tool_call(self, choice: int, call: Call, streamed: bool) -> Json:
        if call.name in self._shapes and self._shapes[call.name].kind == "custom":
            self._custom_inputs[choice, call.number] = CustomInput()
        kind, inner = "function", {"arguments": call.arguments}
        if custom := self._custom_inputs.get((choice, call.number)):
            kind, inner = "custom", {"input": custom.feed(call.arguments)}
        part: Json = {"index": call.number} if streamed else {}
        if not call.id:
            return part | {kind: inner}
        return part | {"id": call.id, "type": kind, kind: {"name": call.name, **inner}}

    def _content(self, delta: Delta, streamed: bool) -> Json:
        message: Json = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        message["content"] = None if delta.calls and not (delta.text or streamed) else delta.text
        if delta.reasoning:  # vLLM's new name, and the one that most clients still read
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if calls := [self._tool_call(delta.index, call, streamed) for call in delta.calls]:
            is_one = self._calls_one_function
            message |= (
                {"function_call": calls[0].get("function")} if is_one else {"tool_calls": calls}
            )
        logprobs = {"content": logprob_entries(delta.logprobs)} if self._wants_logprobs else None
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


class CompletionReply(_OpenAiReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _last_prompt = -1, ""  # that was decoded, since its choices come together

    def _content(self, delta: Delta, streamed: bool) -> Json:
        echo: str | None = None
        is_keep_alive = not (delta.token_ids or delta.finish)
        prompt = delta.index // self._generation.request.n
        if self._body.echo and delta.index not in self._echoed and not is_keep_alive:
            echo = self._prompt_text(prompt)
            self._echoed[delta.index] = len(echo)
        logprobs = None
        if self._wants_logprobs:
            scores, start = (
                (delta.prompt_logprobs, delta.logprobs),
                self._echoed.get(delta.index, 0),
            )
            offsets = chain(
                () if echo is None else self._prompt_offsets(prompt, echo),
                (start + offset for offset in delta.logprobs.offsets),
            )

            def tokens(with_top: bool = False) -> Iterator[ScoredToken]:
                return chain.from_iterable(one.read(with_top) for one in scores)

            logprobs = {
                "tokens": Items(map(_spelling, tokens()), _VALUES),
                "token_logprobs": Items(map(_logprob, tokens()), _VALUES),
                "top_logprobs": Items(map(_top_by_spelling, tokens(with_top=True)), _ENTRIES),
                "text_offset": Items(offsets, _VALUES),
            }
        return {"text": Text(echo + delta.text) if echo else delta.text, "logprobs": logprobs}

    def _prompt_text(self, index: int) -> str:
        """As it was given."""
        if isinstance(given := self._generation.request.prompts[index], str):
            return given
        if index != self._last_prompt[0]:
            self._last_prompt = index, "".join(self._prompt_parts(index))
        return self._last_prompt[1]

    def _prompt_parts(self, index: int) -> Iterator[str]:
        detokenizer = Detokenizer(self._vocabulary, keep=self._vocabulary.special)
        return map(detokenizer.add, self._generation.prompts[index])

    def _prompt_offsets(self, index: int, text: str) -> Iterator[int]:
        at = 0
        for part in self._prompt_parts(index):
            yield at
            # The tokenizer may have added a token, or a space, that the text does not have.
            at += len(next((p for p in (part, part[1:]) if text.startswith(p, at)), ""))


def logprob_entries(scores: Scores) -> Items:
    entries = (
        _chat_entry(one) | {"top_logprobs": list(map(_chat_entry, one.top))} for one in scores
    )
    return Items(entries, _ENTRIES)


def _logprob(token: ScoredToken) -> float | None:
    return None if token.logprob is None else max(token.logprob, _LOWEST_LOGPROB)


def _spelling(token: ScoredToken) -> str:
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:  # part of a character: spelt out, so that no two look alike
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def _chat_entry(token: ScoredToken) -> Json:
    return {"token": _spelling(token), "logprob": _logprob(token), "bytes": list(token.bytes)}


def _top_by_spelling(token: ScoredToken) -> Json | None:
    """The likeliest tokens, and the chosen one if it is not among them."""
    if token.logprob is None:
        return None
    top: Json = {}
    for one in (*token.top, token):
        top.setdefault(_spelling(one), _logprob(one))
    return top
