"""What the operator can ask for. Flags, PADDOCK_* variables and a file's keys come from here.

Each part of the server is given its own group of settings, and no others.
"""

import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from paddock.contract import setting_types as kinds
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.contract.setting_types import setting
from paddock.controller.requests.inputs.fetching import parse_host
from paddock.host.network.keys import without_comment
from paddock.host.settings import (
    JoinerSettings,
    JoinSettings,
    ModelSettings,
    PlacementSettings,
    RaySettings,
)
from paddock.models.files.small_files import read_text
from paddock.text.answers.known import THINKING_FORMS, TOOL_FORMS
from paddock.text.chats.template import templates_in
from paddock.text.conversation import ChatOptions, check_template_kwargs
from paddock.text.json_text import parse_json_object

_TOOL_PARSERS, _REASONING_PARSERS = ["auto", *TOOL_FORMS], ["auto", "none", *THINKING_FORMS]
# An env file's reader may leave a comment in the value, and its words must not be keys.
_Keys = Annotated[tuple[str, ...], BeforeValidator(lambda text: kinds.words(without_comment(text)))]


def _hosts(text: str) -> tuple[str, ...]:
    # An IPv6 address starts like a JSON list.
    entries = kinds.words(text) if re.match(r'\s*\[\s*"', text) else kinds.words(f",{text}")
    for entry in entries:
        parse_host(entry)
    return entries


def _templates(text: str) -> dict[str, str]:
    """By name, from a Jinja file or one like chat_template.json, or as in vLLM, the text."""
    is_inline = "{{" in text or "{%" in text
    source = text if is_inline else read_text(kinds.readable(text))
    if not source.strip():
        raise ValueError(f"{text} is empty")
    if not (re.match(r'\s*\{\s*"', source) or (not is_inline and text.lower().endswith(".json"))):
        return {"default": source}
    name = "it" if is_inline else text
    named = templates_in(parse_json_object(source, name).get("chat_template"))
    if "default" not in named:
        raise ValueError(f"{name} is JSON, but has no chat_template")
    return named


def _template_kwargs(text: str) -> dict[str, Any]:
    check_template_kwargs(kwargs := parse_json_object(text, "it"))
    return kwargs


def _endpoint(text: str) -> str:
    url = re.sub(r"^grpc://|^(?!\w+://)", "http://", text.strip())
    if not re.match(r"https?://[^/\s]+", url):
        raise ValueError(f"{text!r} is not a URL such as http://127.0.0.1:4318/v1/traces")
    if find_spec("opentelemetry") is None or find_spec("opentelemetry.exporter") is None:
        raise ValueError("OpenTelemetry is not installed; install the `otel` extra")
    return url


def _at_least_64_mib(size: int) -> int:
    if size < 64 << 20:
        raise ValueError("it must be at least 64MiB")
    return size


_Hosts = Annotated[tuple[str, ...], BeforeValidator(_hosts), kinds.Metavar("HOST")]
_Endpoint = Annotated[str | None, BeforeValidator(_endpoint), kinds.Metavar("URL")]
_Templates = Annotated[dict[str, str] | None, BeforeValidator(_templates), kinds.Metavar("FILE")]
_Variables = Annotated[
    dict[str, Any] | None, BeforeValidator(_template_kwargs), kinds.Metavar("JSON")
]
_ToolParser = Annotated[
    str,
    kinds.one_of(_TOOL_PARSERS),
    kinds.also_spelt(qwen3_coder="qwen3_xml"),
    kinds.Metavar("|".join(_TOOL_PARSERS)),
]
_ReasoningParser = Annotated[
    str,
    kinds.one_of(_REASONING_PARSERS),
    kinds.also_spelt(deepseek_r1="qwen3", openai_gptoss="auto"),
    kinds.Metavar("|".join(_REASONING_PARSERS)),
]


@dataclass(frozen=True)
class RequestSettings:
    """How one model's requests are read and answered."""

    served_model_name: str | None = setting(None, "What requests call it. [default: MODEL]", "NAME")
    max_output_tokens: kinds.Count | None = setting(None, "End every answer at this many tokens.")
    max_thinking_tokens: kinds.WholeNumber | None = setting(
        None, "Close every thought after this many tokens."
    )
    max_image_edge: kinds.Count | None = setting(
        None, "Scale an image's longer side to no more pixels. [default: the model's]"
    )
    allowed_media_domains: _Hosts = setting(
        (), "Fetch images from this host, *.domain or host:port. Repeatable."
    )
    chat_template: _Templates = setting(
        None, "A template in place of the model's, as Jinja or in JSON."
    )
    chat_template_kwargs: _Variables = setting(
        None,
        "Variables for the template; a request's own override them.",
        alias="default-chat-template-kwargs",
    )
    tool_call_parser: _ToolParser = setting(
        "auto", "The form of tool calls; auto goes by the template."
    )
    enable_auto_tool_choice: bool = setting(True, "Taken for vLLM's sake: tools are always on.")
    reasoning_parser: _ReasoningParser = setting(
        "auto", "The form of thinking; auto goes by the template."
    )
    pooling: Literal["auto", "cls", "last", "mean", "yes-no"] = setting(
        "auto", "How to embed, or with yes-no rerank; auto is the checkpoint's own."
    )
    allow_embedding_token_ids: bool = setting(False, "Let /v1/embeddings take token ids as input.")

    @property
    def chat_options(self) -> ChatOptions:
        kwargs = self.chat_template_kwargs or {}
        return ChatOptions(self.chat_template, kwargs, self.tool_call_parser, self.reasoning_parser)


@dataclass(frozen=True)
class ServiceSettings:
    """What holds for every request, whatever its model."""

    routing: Literal["cost", "least-loaded", "round-robin"] = setting(
        "cost", "How to choose a worker."
    )
    max_queued: kinds.Count | None = setting(
        None, "Sequences that may wait before requests are refused. [default: 1024 a worker]"
    )
    request_memory: Annotated[kinds.Size, AfterValidator(_at_least_64_mib)] | None = setting(
        None, "The controller's memory for all open requests. [default: 128 MiB, and 64 a worker]"
    )
    response_store_size: kinds.SizeOrZero = setting(
        64 << 20, "The controller's memory for what /v1/responses stores; 0 is off."
    )
    share_prefix_cache: bool = setting(False, "Let different keys reuse each other's prefixes.")
    stream_keep_alive: kinds.Duration = setting(
        15, "Send an empty chunk to a stream that is this quiet; 0 is off."
    )
    shutdown_timeout: kinds.Duration = setting(
        25, "How long open requests may go on after SIGTERM."
    )
    log_format: Literal["text", "json"] = setting("text", "json writes one object a line.")
    enable_log_requests: bool = setting(False, "Log each request's id, sizes and outcome.")
    otlp_traces_endpoint: _Endpoint = setting(
        None, "Send OpenTelemetry traces here: over HTTP if it has a path, or else over gRPC."
    )
    log_prompts: bool = setting(False, "Log each request, and its prompt too.")


@dataclass(frozen=True)
class ListenSettings:
    host: str = setting("127.0.0.1", "The server's address.", "ADDRESS")
    grpc_port: kinds.Port = setting(50051, "For gRPC.")
    http_port: kinds.Port = setting(8000, "For HTTP.", alias="port")
    api_key: _Keys = setting((), "Requests must bring one of these. Repeat it for several.", "KEY")
    api_key_file: kinds.File | None = setting(
        None, "More keys, one a line, with names and limits. It is read again when it changes."
    )
    admin_key: _Keys = setting(
        (), "Lets others than the server's own user load models and restart workers.", "KEY"
    )
    allow_anonymous: bool = setting(False, "Serve beyond loopback without keys or certificates.")
    ssl_certfile: kinds.File | None = setting(
        None, "Serve TLS on both ports, with this PEM certificate chain."
    )
    ssl_keyfile: kinds.File | None = setting(None, "Its private key. [default: in the same file]")
    ssl_ca_certs: kinds.File | None = setting(
        None, "Clients must show a certificate from these authorities."
    )
    allowed_origins: kinds.Words = setting(
        (), "Web pages that may call the HTTP port, or *. Repeatable.", "ORIGIN"
    )
    allowed_hosts: kinds.Words = setting(
        (), "Names that a server without keys answers to, or *. Repeatable.", "NAME"
    )

    @property
    def http_scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"


@dataclass(frozen=True)
class Settings:
    """What a command has read. It hands the groups out."""

    models: ModelSettings
    placement: PlacementSettings
    engine: EngineConfig
    requests: RequestSettings
    service: ServiceSettings
    listen: ListenSettings
    joining: JoinSettings
    ray: RaySettings

    @property
    def name(self) -> str:
        return self.requests.served_model_name or self.models.model

    @property
    def has_own_workers(self) -> bool:
        return self.placement.workers != 0 and not self.ray.ray

    def for_joiner(self) -> JoinerSettings:
        """Without the secret, since Ray carries this in clear. An Invitation has the keys."""
        if self.ray.ray and self.placement.doctor_report:
            raise PaddockError("--doctor-report is of one machine, so it cannot be used with --ray")
        own = self.engine.device, self.engine.instruction_set, self.listen.host
        disk = (
            (self.engine.cache_dir, self.engine.cache_dir_size) if self.engine.cache_dir else None
        )
        joining = replace(self.joining, join_secret=None)
        return JoinerSettings(
            self.models, self.placement, joining, *own, self.service.shutdown_timeout, disk
        )


# Left empty, one of these is more likely a secret that went missing than a wish for none.
GUARDS = (
    *("api_key", "api_key_file", "admin_key", "ssl_certfile", "ssl_ca_certs"),
    *("join_secret", "join_secret_file", "join_certfile", "join_ca_file"),
)

# What `paddock worker` alone takes, and what it shares with `serve`.
JOINING_ONLY = ("join", "join_timeout", "host_name", "health_port")
JOINING_SHARED = (
    *("model", "revision", "workers", "cores_per_worker", "cores", "cpuset", "memory_nodes"),
    *("device", "instruction_set", "kv_cache_size", "shutdown_timeout", "host", "log_format"),
    *("tensor_parallel_size", "optimize", "doctor_report"),
    *("cache_dir", "cache_dir_size", "cache_spill_nodes", "cache_spill_size"),
    *("memory", "join_secret", "join_secret_file", "join_ca_file"),
)
