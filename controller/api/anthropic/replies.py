"""A generation in the shape of Anthropic's /v1/messages."""

from paddock.contract.errors import RequestError
from paddock.controller.api.anthropic.requests import MessagesBody
from paddock.controller.api.block_replies import Block, BlockReply
from paddock.controller.api.http.errors import anthropic_error
from paddock.controller.api.http.responses import Events, Json
from paddock.controller.requests.outputs.generation import Generation

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesReply(BlockReply):
    def __init__(self, generation: Generation, body: MessagesBody) -> None:
        super().__init__(generation, generation.model.name)

    def opening(self) -> Events:
        return self._write([{"type": "message_start", "message": self._result()}])

    def keep_alive(self) -> Events:
        return self._write([{"type": "ping"}])

    def closing(self) -> Events:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        delta["timings"] = self._generation.timings._asdict()
        return self._write([delta, {"type": "message_stop"}])

    def failure(self, error: RequestError) -> Events:
        return self._write([anthropic_error(error)])

    def _opened(self, block: Block) -> list[Json]:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        ]

    def _grown(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def _closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _result(self) -> Json:
        return {
            "id": f"msg_{self._generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "seed": self._generation.seed,
            # A client would run a call that was cut short, with nothing for its input.
            "content": [_content(one) for one in self._blocks if not one.is_broken_call],
            **self._ending(),
            "usage": self._usage(),
            "timings": self._generation.timings._asdict(),
        }

    def _ending(self) -> Json:
        if isinstance(stop := self._last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": _STOP_REASONS[self._last.finish], "stop_sequence": None}

    def _usage(self) -> Json:
        prompt, completion, cached = self._generation.usage
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": completion,
        }


def _content(block: Block) -> Json:
    match block.kind:
        case "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        case "text":
            return {"type": "text", "text": block.text}
        case "call":
            call = block.call
            return {
                "type": "tool_use",
                "id": call.id,
                "name": call.name,
                "input": block.arguments or {},
            }
