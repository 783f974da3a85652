"""A generation in the shape of /v1/responses."""

import itertools
import json
import secrets
import time
from collections.abc import Iterable

from paddock.contract.errors import RequestError
from paddock.controller.api.block_replies import Block, BlockReply
from paddock.controller.api.http.errors import openai_error
from paddock.controller.api.http.json_writer import Written
from paddock.controller.api.http.responses import Events, Json
from paddock.controller.api.openai.replies import logprob_entries
from paddock.controller.api.openai.responses.requests import ResponsesBody
from paddock.controller.api.openai.responses.store import ResponseStore, Stored
from paddock.controller.api.openai.tools import BUILT_IN, CustomInput, Shape
from paddock.controller.requests.call import current_call
from paddock.controller.requests.outputs.generation import Generation
from paddock.controller.requests.outputs.logprobs import Scores
from paddock.controller.requests.request import Delta

_STREAMS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "custom": "ctc"}


class ResponsesReply(BlockReply):
    def __init__(
        self, generation: Generation, body: ResponsesBody, model: str, store: ResponseStore
    ) -> None:
        super().__init__(generation, model)
        self._body, self._shapes, self._store = body, body.shapes, store
        self._client = current_call.get().client
        # Not the request's id, which a client may choose, and another guess.
        self._name = secrets.token_hex(16)
        self._numbers = itertools.count()
        self._logprobs, self._unsent_logprobs = Scores(), Scores()
        self._reasoning_tokens = 0
        self._custom_input = CustomInput()
        self._own: Json = {
            "id": f"resp_{self._name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "seed": generation.seed,
            "store": body.store,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
        }
        self._envelope: Json = self._own | {"output": []}
        self._envelope |= {name: Written(text) for name, text in body.echoed.items()}

    def opening(self) -> Events:
        created = {"type": "response.created", "response": self._envelope}
        return itertools.chain(self._write([created]), self.keep_alive())

    def events(self, delta: Delta) -> Events:
        if delta.logprobs:
            self._logprobs.extend(delta.logprobs)
            self._unsent_logprobs.extend(delta.logprobs)
        self._reasoning_tokens += delta.reasoning_tokens
        return super().events(delta)

    def keep_alive(self) -> Events:
        return self._write([{"type": "response.in_progress", "response": self._envelope}])

    def closing(self) -> Events:
        result = self._result()
        return self._write([{"type": f"response.{result['status']}", "response": result}])

    def failure(self, error: RequestError) -> Events:
        details = openai_error(error)["error"]
        cause = {"code": details["code"] or "server_error", "message": details["message"]}
        failed = self._envelope | {"status": "failed", "error": cause}
        return self._write([{"type": "response.failed", "response": failed}])

    def _write(self, events: Iterable[Json]) -> Events:
        return super()._write([one | {"sequence_number": next(self._numbers)} for one in events])

    def _opened(self, block: Block) -> list[Json]:
        if (kind := self._kind(block)) in BUILT_IN:
            return []  # its item has no place for arguments that are not whole
        self._custom_input, item = CustomInput(), self._item(block)
        if block.kind == "call":
            return [self._added(block, item)]
        empty: Json = self._part(block) | ({"logprobs": []} if kind == "text" else {})
        part = self._about(block, "content_part.added", part=empty)
        return [self._added(block, item | {"content": []}), part]

    def _grown(self, block: Block, text: str) -> list[Json]:
        kind = self._kind(block)
        text = self._custom_input.feed(text) if kind == "custom" else text
        if kind in BUILT_IN or not text:
            return []
        event = self._about(block, f"{_STREAMS[kind]}.delta", delta=text)
        if kind == "text":
            event["logprobs"] = []
            if self._unsent_logprobs:
                event["logprobs"] = logprob_entries(self._unsent_logprobs)
                self._unsent_logprobs = Scores()
        return [event]

    def _closed(self, block: Block) -> list[Json]:
        if not self._has_item(block):
            return []
        kind, item = self._kind(block), self._item(block)
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if kind in BUILT_IN:
            return [self._added(block, item), done]
        name = f"{_STREAMS[kind]}.done"
        if kind == "custom":
            return [self._about(block, name, input=item["input"]), done]
        if kind == "function":
            return [self._about(block, name, name=item["name"], arguments=block.text), done]
        return [
            self._about(block, name, text=block.text, logprobs=[]),
            self._about(block, "content_part.done", part=self._part(block)),
            done,
        ]

    def _result(self) -> Json:
        """It is stored before the client can know that it has ended."""
        prompt, completion, cached = self._generation.usage
        is_cut = self._last.finish == "length"
        ending = {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "timings": self._generation.timings._asdict(),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": completion,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": prompt + completion,
            },
        }
        output = [self._item(block) for block in self._blocks if self._has_item(block)]
        is_stored = self._body.store and self._keep(self._own | ending, output)
        return self._envelope | ending | {"output": output, "store": is_stored}

    def _keep(self, own: Json, output: list[Json]) -> bool:
        # Log-probabilities are written lazily, and are not kept.
        items = tuple(json.dumps(item, default=lambda _: []) for item in output)
        fields = {name: json.dumps(value) for name, value in own.items()} | self._body.echoed
        stored = Stored(*self._body.to_store, items, fields)
        if is_taken := self._store.takes(stored):
            self._store.put(self._client, own["id"], stored)
        return is_taken

    def _shape(self, block: Block) -> Shape:
        return self._shapes.get(block.call.name) or Shape("function", block.call.name)

    def _kind(self, block: Block) -> str:
        return self._shape(block).kind if block.kind == "call" else block.kind

    def _has_item(self, block: Block) -> bool:
        return not (self._kind(block) in BUILT_IN and block.is_broken_call)

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES.get(self._kind(block), 'fc')}_{self._name}_{block.index}"

    def _added(self, block: Block, item: Json) -> Json:
        item = item | {"status": "in_progress"}
        return {"type": "response.output_item.added", "output_index": block.index, "item": item}

    def _about(self, block: Block, name: str, /, **more: object) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{name}", **place, **more}

    def _part(self, block: Block) -> Json:
        part = {"type": _STREAMS[block.kind], "text": block.text}
        return part | (
            {"annotations": [], "logprobs": logprob_entries(self._logprobs)}
            if block.kind == "text"
            else {}
        )

    def _item(self, block: Block) -> Json:
        is_cut = self._last.finish == "length" and block is self._blocks[-1]
        if block.kind == "call":
            is_cut = block.is_broken_call
        item = {"id": self._id(block), "status": "incomplete" if is_cut else "completed"}
        match block.kind:
            case "reasoning":
                return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
            case "text":
                content = [self._part(block)]
                return item | {"type": "message", "role": "assistant", "content": content}
            case "call":
                return item | {"call_id": block.call.id} | _call(self._shape(block), block)


def _call(shape: Shape, block: Block) -> Json:
    named = {"name": shape.name} | ({"namespace": shape.namespace} if shape.namespace else {})
    if shape.kind == "function":
        return {"type": "function_call", **named, "arguments": block.text}
    if shape.kind == "custom":
        return {"type": "custom_tool_call", **named, "input": CustomInput().feed(block.text)}
    given = block.arguments or {}
    if given.get("type") == "delete_file":
        given.pop("diff", None)
    fields: dict[str, Json] = {
        "shell": {"action": {"timeout_ms": None, "max_output_length": None, **given}},
        "local_shell": {"action": {"type": "exec", "env": {}, **given}},
        "apply_patch": {"operation": given},
        "tool_search": {"arguments": given, "execution": "client"},
    }
    return {"type": f"{shape.kind}_call", **fields[shape.kind]}
