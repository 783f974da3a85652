"""The bodies of OpenAI's two completion routes, with vLLM's extensions, translated to ours."""

from functools import cached_property
from typing import Any

from pydantic import AliasChoices, Field, field_validator

from paddock.contract.errors import RequestError
from paddock.controller.api.bodies import Fields, GenerationBody, Many
from paddock.controller.api.chat_parts import TemplateFields, effort_variables, parts_of
from paddock.controller.api.client_tools import needs_a_host
from paddock.controller.api.openai.tools import ToolSet
from paddock.controller.requests.inputs.prompt_embeddings import PromptEmbeddings
from paddock.controller.requests.request import Prompt, Request, Resume
from paddock.models.images.image import from_base64
from paddock.text.conversation import Conversation, Message, PastCall, make_message


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Resume(Fields):
    token_ids: Many[Many[int]]
    digest: str = ""


class OpenAiBody(GenerationBody):
    n: int = 1
    return_token_ids: bool = False
    resume: _Resume | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    response_format: Any = None
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False

    def _completions(self, prompts: list[Prompt], **own: Any) -> Request:
        newer = self.max_completion_tokens
        return self._request(
            prompts,
            {"response_format": self.response_format},
            resume=self.resume and Resume(self.resume.token_ids, self.resume.digest),
            n=self.n,
            max_tokens=self.max_tokens if newer is None else newer,
            **own,
        )


class _Array(Fields):
    dtype: str = "float32"
    shape: Many[int]
    data: str

    def to_prompt(self) -> PromptEmbeddings:
        data = from_base64(self.data.encode(), "prompt_embeds.data")
        return PromptEmbeddings(self.dtype, self.shape, data)


class CompletionBody(OpenAiBody):
    unsupported = {
        **OpenAiBody.unsupported,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
    }

    prompt: Any = None
    prompt_embeds: Many[_Array] = []
    logprobs: int | None = None
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @field_validator("prompt_embeds", mode="before")
    @classmethod
    def _one_or_many_arrays(cls, given: Any) -> Any:
        arrays = given if isinstance(given, list) else [given]
        if not all(isinstance(array, dict) for array in arrays):
            raise ValueError("it takes dtype, shape and base64 data; a saved tensor is not read")
        return arrays

    def _prompts(self) -> list[Prompt]:
        prompt = self.prompt
        if not self.prompt_embeds:
            many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
            return [_text_or_ids(one) for one in (prompt if many else [prompt])]
        if prompt or self.echo:
            raise RequestError("prompt_embeds goes with neither prompt nor echo", field="prompt")
        return [array.to_prompt() for array in self.prompt_embeds]

    def to_request(self) -> Request:
        return self._completions(
            self._prompts(),
            default_max_tokens=16,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )


class _CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class _CustomCall(Fields):
    name: str
    input: str = ""


class _ToolCall(Fields):
    id: str = ""
    function: _CalledFunction | None = None
    custom: _CustomCall | None = None

    def to_call(self) -> PastCall:
        if self.function:
            return PastCall(self.id, self.function.name, self.function.arguments)
        if self.custom:
            return PastCall(self.id, self.custom.name, {"input": self.custom.input})
        raise RequestError("a tool call needs a function, or a custom call", field="messages")


class _ChatMessage(Fields):
    role: str
    content: Any = []
    refusal: str = ""
    audio: Any = None
    name: str | None = None
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning", "reasoning_content"))
    tool_calls: Many[_ToolCall] = []
    tool_call_id: str | None = None
    function_call: _CalledFunction | None = None

    def to_message(self) -> Message:
        if self.audio:
            raise needs_a_host("a message's audio", "messages")
        calls = [call.to_call() for call in self.tool_calls]
        calls += [_ToolCall(function=self.function_call).to_call()] if self.function_call else []
        content = parts_of(self.content) + [self.refusal] * bool(self.refusal)
        role = "tool" if self.role == "function" else self.role
        return make_message(role, content, self.name, self.reasoning, calls, self.tool_call_id)


class ChatFields(TemplateFields):
    messages: Many[_ChatMessage]
    tools: Many[dict[str, Any]] = []
    tool_choice: Any = Field("auto", validation_alias=AliasChoices("tool_choice", "function_call"))
    parallel_tool_calls: bool = True
    # The older form of tools, whose reply has one `function_call`.
    functions: Many[dict[str, Any]] = []
    reasoning_effort: str | None = None

    @cached_property
    def tool_set(self) -> ToolSet:
        return ToolSet(self.tools or self.functions)

    @property
    def calls_one_function(self) -> bool:
        return bool(self.functions and not self.tools)

    def to_conversation(self) -> Conversation:
        parallel = self.parallel_tool_calls and not self.calls_one_function
        return self._conversation(
            [message.to_message() for message in self.messages],
            self.tool_set.tools,
            self.tool_set.choice(self.tool_choice, parallel),
            **effort_variables(self.reasoning_effort),
        )


class ChatBody(OpenAiBody, ChatFields):
    logprobs: bool = False
    top_logprobs: int = 0

    def to_request(self) -> Request:
        if self.echo:
            raise RequestError("echo is not supported for chat", field="echo")
        return self._completions(
            [self.to_conversation()],
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )


def _text_or_ids(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list):
        kinds = set(map(type, prompt))
        if kinds <= {int}:
            return prompt
        if kinds <= {int, float} and all(token % 1 == 0 for token in prompt):
            return list(map(int, prompt))
    raise RequestError(
        "prompt must be a string, a list of token ids, or a list of either", field="prompt"
    )
