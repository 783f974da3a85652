"""A generation in the shape of /v1/responses."""

import itertools
import time
from collections.abc import Iterable

from paddock.controller.api.block_replies import Block, BlockReply
from paddock.controller.api.http_errors import openai_error
from paddock.controller.api.http_responses import Events, Json
from paddock.controller.api.openai_replies import logprob_entries
from paddock.controller.api.responses_requests import ResponsesBody
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.request import Piece
from paddock.controller.generation.scores import Scores
from paddock.controller.generation.service import GenerationService
from paddock.errors import RequestError

_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponsesReply(BlockReply):
    def __init__(
        self, generation: Generation, body: ResponsesBody, service: GenerationService
    ) -> None:
        super().__init__(generation, service.model_name)
        self._numbers = itertools.count()
        self._logprobs, self._unsent_logprobs = Scores(), Scores()
        self._reasoning_tokens = 0
        self._envelope: Json = {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "seed": generation.seed,
            "store": False,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            **body.echoed,
        }

    def opening(self) -> Events:
        created = {"type": "response.created", "response": self._envelope}
        return itertools.chain(self._write([created]), self.keep_alive())

    def events(self, piece: Piece) -> Events:
        if piece.logprobs:
            self._logprobs.extend(piece.logprobs)
            self._unsent_logprobs.extend(piece.logprobs)
        self._reasoning_tokens += piece.reasoning_tokens
        return super().events(piece)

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
        item = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [added]
        item["content"] = []
        empty: Json = self._part(block) | ({"logprobs": []} if block.kind == "text" else {})
        return [added, self._about(block, "content_part.added", part=empty)]

    def _grown(self, block: Block, text: str) -> Json:
        event = self._about(block, f"{_STREAMS[block.kind]}.delta", delta=text)
        if block.kind == "text":
            event["logprobs"] = []
            if self._unsent_logprobs:
                event["logprobs"] = logprob_entries(self._unsent_logprobs)
                self._unsent_logprobs = Scores()
        return event

    def _closed(self, block: Block) -> list[Json]:
        name, item = f"{_STREAMS[block.kind]}.done", self._item(block)
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [self._about(block, name, name=block.call.name, arguments=block.text), done]
        return [
            self._about(block, name, text=block.text, logprobs=[]),
            self._about(block, "content_part.done", part=self._part(block)),
            done,
        ]

    def _result(self) -> Json:
        prompt, completion, cached = self._generation.usage
        is_cut = self._last.finish == "length"
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self._blocks)),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": completion,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": prompt + completion,
            },
        }

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._generation.id}_{block.index}"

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
        item = {"id": self._id(block), "status": "incomplete" if is_cut else "completed"}
        match block.kind:
            case "reasoning":
                return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
            case "text":
                return item | {
                    "type": "message",
                    "role": "assistant",
                    "content": [self._part(block)],
                }
            case "call":
                call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
                return item | {"type": "function_call", **call}
