"""paddock.v1's messages to our requests, and our deltas to its messages."""

from typing import Any, cast

from paddock.contract.errors import RequestError
from paddock.contract.sampling import SAMPLING_TYPES
from paddock.controller.requests.inputs.prompt_embeddings import PromptEmbeddings
from paddock.controller.requests.outputs.generation import Generation
from paddock.controller.requests.outputs.logprobs import Scores
from paddock.controller.requests.request import Delta, Prompt, Request, Resume
from paddock.models.images.image import ImageInput, TextWithImages
from paddock.proto import inference_pb2 as api
from paddock.text.conversation import (
    MAX_MESSAGES,
    Conversation,
    Message,
    Mode,
    PastCall,
    Tool,
    ToolChoice,
    make_message,
)
from paddock.text.grammars.constraint import Constraint
from paddock.text.json_text import parse_json_object

_FINISH = {
    None: api.FINISH_REASON_UNSPECIFIED,
    "stop": api.FINISH_REASON_STOP,
    "length": api.FINISH_REASON_LENGTH,
    "tool_calls": api.FINISH_REASON_TOOL_CALLS,
}
_SAME_NAMES = Request.__dataclass_fields__.keys()


def to_prompt(request: api.GenerateRequest | api.TokenizeRequest) -> Prompt:
    if isinstance(request, api.GenerateRequest) and request.images:
        if not request.HasField("text"):
            raise RequestError(
                "images go with a text prompt; a chat has them in its messages", field="images"
            )
        return TextWithImages(request.text, list(map(_image, request.images)))
    if request.HasField("text"):
        return request.text
    if request.HasField("chat"):
        return _conversation(request.chat)
    if isinstance(request, api.GenerateRequest) and request.HasField("token_ids"):
        return list(request.token_ids.ids)
    if isinstance(request, api.GenerateRequest) and request.HasField("prompt_embeds"):
        given = request.prompt_embeds
        return PromptEmbeddings(given.dtype or "float32", given.shape, given.data)
    raise RequestError("the request has no prompt", field="prompt")


def to_request(request: api.GenerateRequest) -> Request:
    present = {field.name: value for field, value in request.ListFields()}
    given = {name: present[name] for name in present.keys() & _SAME_NAMES}
    given["sampling"] = {name: present[name] for name in present.keys() & SAMPLING_TYPES}
    given["stop"], given["stop_token_ids"] = list(request.stop), list(request.stop_token_ids)
    given["logit_bias"] = dict(request.logit_bias)
    if "resume" in given:
        given["resume"] = Resume([one.ids for one in request.resume.choices], request.resume.digest)
    return Request([to_prompt(request)], constraint=_constraint(request), **given)


def _constraint(request: api.GenerateRequest) -> Constraint | None:
    match request.WhichOneof("constraint"):
        case "json_schema":
            return Constraint("json", request.json_schema, "json_schema")
        case "regex":
            return Constraint("regex", request.regex, "regex")
        case "choice":
            return Constraint("choice", list(request.choice.texts), "choice")
        case "grammar":
            return Constraint("grammar", request.grammar, "grammar")
    return None


def _conversation(chat: api.Chat) -> Conversation:
    if len(chat.messages) > MAX_MESSAGES:  # before any of them is looked at
        raise RequestError(f"messages is longer than the limit of {MAX_MESSAGES}", field="messages")
    if (mode := chat.tool_choice or "auto") not in ("auto", "none", "required"):
        raise RequestError("tool_choice must be auto, none or required", field="tool_choice")
    return Conversation(
        list(map(_message, chat.messages)),
        list(map(_tool, chat.tools)),
        ToolChoice(
            cast(Mode, mode),
            tuple(chat.allowed_tools),
            chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        ),
        _json_object(chat.chat_template_kwargs, "chat_template_kwargs") or {},
        chat.add_generation_prompt or not chat.HasField("add_generation_prompt"),
        chat.continue_final_message,
    )


def _message(turn: api.ChatMessage) -> Message:
    calls = [PastCall(call.id, call.name, call.arguments) for call in turn.tool_calls]
    parts: list[str | ImageInput] = [turn.content] if turn.content else []
    parts += [_image(one.image) if one.HasField("image") else one.text for one in turn.parts]
    return make_message(turn.role, parts, turn.name, turn.reasoning, calls, turn.tool_call_id)


def _image(image: api.Image) -> ImageInput:
    return ImageInput(image.url if image.HasField("url") else image.data, image.detail)


def _tool(tool: api.Tool) -> Tool:
    return Tool.of(
        name=tool.name,
        description=tool.description or None,
        parameters=_json_object(tool.parameters, "a tool's parameters"),
        strict=tool.strict or None,
    )


def _json_object(text: str, what: str) -> dict[str, Any] | None:
    return parse_json_object(text, what) if text else None


def to_response(generation: Generation, deltas: list[Delta]) -> api.GenerateResponse:
    response = api.GenerateResponse(
        id=generation.id, model=generation.model.name, seed=generation.seed
    )
    if not generation.has_told_digest:
        generation.has_told_digest, response.digest = True, generation.model.digest
    if generation.is_finished:
        response.usage.CopyFrom(api.Usage(**generation.usage._asdict()))
        response.timings.CopyFrom(api.Timings(**generation.timings._asdict()))
    for delta in deltas:
        _fill_choice(response.choices.add(), delta)
    return response


def _fill_choice(choice: api.Choice, delta: Delta) -> None:
    choice.index, choice.text = delta.index, delta.text
    choice.token_ids.extend(delta.token_ids)
    if delta.logprobs or delta.prompt_logprobs:
        _fill_logprobs(choice.logprobs, delta.logprobs)
        _fill_logprobs(choice.prompt_logprobs, delta.prompt_logprobs)
    choice.reasoning, choice.finish_reason = delta.reasoning, _FINISH[delta.finish]
    for number, call_id, name, arguments in delta.calls:
        choice.tool_calls.add(index=number, id=call_id, name=name, arguments=arguments)
    if isinstance(delta.stop_reason, str):
        choice.stop_string = delta.stop_reason
    elif delta.stop_reason is not None:
        choice.stop_token_id = delta.stop_reason


def _fill_logprobs(entries: Any, scores: Scores) -> None:
    for token in scores:
        entry = entries.add(token_id=token.id, token=token.bytes, logprob=token.logprob)
        for other in token.top:
            entry.top.add(token_id=other.id, token=other.bytes, logprob=other.logprob)
