"""Turns a request's prompts into what engines are sent, with the model's defaults filled in."""

import copy
import itertools
import math
import secrets
from array import array
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from weakref import WeakValueDictionary

from paddock.contract.block_hash import extend_hashes
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError, RequestError
from paddock.contract.requests import EngineRequest, Generate, Pool, ThinkingBudget, Vocabulary
from paddock.controller.requests.inputs.adapter_texts import Texts, texts_of
from paddock.controller.requests.inputs.images import ImageReader, ReadImages
from paddock.controller.requests.inputs.inserts import FilledPrompt, from_embeddings, with_images
from paddock.controller.requests.inputs.prompt_embeddings import PromptEmbeddings
from paddock.controller.requests.inputs.truncation import truncate
from paddock.controller.requests.outputs.choice import Choice, Prepared
from paddock.controller.requests.outputs.transcriber import Transcriber
from paddock.controller.requests.request import BaseRequest, Prompt, Request, images_of
from paddock.controller.settings import RequestSettings
from paddock.limits.budget import holding, keep
from paddock.models.adapters.adapter import Adapter
from paddock.models.checkpoint import Checkpoint
from paddock.models.generation_defaults import read_generation_defaults
from paddock.models.images.image import TextWithImages
from paddock.text.answers.dialect import Expectation
from paddock.text.conversation import ChatOptions, Conversation, characters_in
from paddock.text.detokenizer import Detokenizer, decode
from paddock.text.grammars.constraint import MAX_SCHEMA_CHARACTERS
from paddock.text.tokenizer import Tokenizer
from paddock.text.windows import TooManyTokens

# Enough of a prompt's end to tell whether it has opened or closed a thought.
_END_TOKENS = 64
# A choice's own objects, and a token of its prompt in an array, a block's hash and the router.
JOB_BYTES, _TOKEN_BYTES = 6 << 10, 20
# For each character of a schema, while it is turned into a grammar.
_SCHEMA_BYTES = 40
# A bias that no temperature undoes.
_BANNED = -1e9


class InputProcessor:
    """None of it waits for anything, so it can run on any thread."""

    def __init__(self, model: Checkpoint, config: EngineConfig, settings: RequestSettings) -> None:
        self._model, self._config, self._settings = model, config, settings
        self.context, self._vocab_size = config.max_model_len, model.config.vocab_size
        self.images = ImageReader(model, config.max_image_megapixels, settings)
        placeholder = self.images.placeholder
        self.defaults = read_generation_defaults(model.folder)
        self.tokenizer = self._read_tokenizer(settings.chat_options, ())
        self._placeholder_token = self.tokenizer.encode(placeholder or "", False)
        if placeholder and len(self._placeholder_token) != 1:
            raise PaddockError(f"the tokenizer in {model.folder} has no token {placeholder}")
        self._ids = itertools.count(1)
        self.adapter: Adapter | None = None
        self._plain = self
        self._tokenizers = WeakValueDictionary[Texts, Tokenizer]()

    def with_adapter(self, adapter: Adapter) -> "InputProcessor":
        """Adapters that have the same template and end of a turn share a tokenizer."""
        made, options = copy.copy(self._plain), self._settings.chat_options
        made.adapter = adapter
        if texts := texts_of(adapter, self._plain.tokenizer, bool(options.templates)):
            options = replace(options, templates=options.templates or dict(texts.templates))
            tokenizer = self._tokenizers.get(texts) or self._read_tokenizer(options, texts.ends)
            made.tokenizer = self._tokenizers[texts] = tokenizer
        return made

    def _read_tokenizer(self, options: ChatOptions, ends: Iterable[int]) -> Tokenizer:
        every_end = self.defaults.end_tokens.union(ends)
        return Tokenizer(self._model.folder, options, self.images.mark, self._vocab_size, every_end)

    def encode(
        self, prompt: Prompt, add_special_tokens: bool, read: ReadImages, most: int | None = None
    ) -> FilledPrompt:
        if isinstance(prompt, list):
            return FilledPrompt(prompt)
        if isinstance(prompt, str):
            return FilledPrompt(self.tokenizer.encode(prompt, add_special_tokens, most))
        if isinstance(prompt, PromptEmbeddings):
            if not self._model.reads_embeddings:
                raise RequestError("this model's layers need token ids", field="prompt_embeds")
            keep(size := 4 * math.prod(prompt.shape))
            with holding(0 if prompt.dtype == "float32" else 2 * size):
                return from_embeddings(prompt.rows(self._model.config.hidden_size))
        images = [read[image] for image in images_of(prompt)]
        spellings = [image.spelling for image in images]
        if isinstance(prompt, Conversation):
            tokens = self.tokenizer.encode_chat(prompt, spellings, most)
        else:
            text = self.tokenizer.spell_out_images(prompt.text, spellings, "the prompt")
            tokens = self.tokenizer.encode(text, add_special_tokens, most)
        if not images:
            return FilledPrompt(tokens)
        contents, tiles = [one.content for one in images], [one.tiles for one in images]
        return with_images(tokens, self._placeholder_token[0], contents, tiles)

    def engine_request(
        self, request: BaseRequest, prompt: FilledPrompt, task: Generate | Pool, tenant: bytes
    ) -> tuple[EngineRequest, list[bytes]]:
        """With the hashes of its full blocks. Only the calls of one tenant share what is cached."""
        tokens, inserts, _ = prompt
        if len(tokens) > self.context:
            raise self.too_long(f"the prompt has {len(tokens)} tokens")
        if not tokens:
            raise RequestError("the prompt is empty", field="prompt")
        self.check_tokens(tokens, "prompt")
        keep(_TOKEN_BYTES * len(tokens))
        salt, hashes = tenant + request.cache_salt.encode(), list[bytes]()
        adapter, ids = self.adapter.digest if self.adapter else b"", array("I", tokens)
        made = EngineRequest(
            next(self._ids), ids, task, 0, (), salt, request.priority, inserts, adapter
        )
        if self._config.enable_prefix_caching:
            extend_hashes(hashes, tokens, self._config.block_size, made.namespace, inserts)
        return made, hashes

    def prepare(
        self, request: Request, seed: int, read: ReadImages, tenant: bytes
    ) -> list[Prepared]:
        task = self._shared_task(request, seed)
        return [self._prepare(request, one, task, read, tenant) for one in request.prompts]

    def grammar(self, request: Request, prompt: Prepared) -> str:
        """For a request that may have one. It may take long."""
        first, constraint, ends = request.prompts[0], request.constraint, self.tokenizer.end_tokens
        is_demanded = constraint or (isinstance(first, Conversation) and first.demands_a_form)
        if is_demanded and not ends:
            field = constraint.field if constraint else "tools"
            raise RequestError(f"{field} needs a model with an end-of-text token", field=field)
        with holding(_SCHEMA_BYTES * size_of_grammar(request)):
            grammar = prompt.expected.grammar(constraint, prompt.request.cache_salt)
        # Nothing can follow a grammar's end, so one that was not asked for gives way to ignore_eos.
        if not is_demanded and (request.ignore_eos or not ends):
            return ""
        keep(3 * len(grammar))
        _ = self._plain._vocabulary
        return grammar

    def choices(self, request: Request, prompts: list[Prepared], grammar: str) -> list[Choice]:
        ends = self.tokenizer.end_tokens if grammar or not request.ignore_eos else ()
        stops, choices = array("I", [*ends, *request.stop_token_ids]), list[Choice]()
        for given, prompt in zip(request.prompts, prompts, strict=True):
            keep(request.n * (JOB_BYTES + 8 * len(request.stop)))
            for number in range(request.n):
                task = replace(prompt.task, choice=number, grammar=grammar, stop_tokens=stops)
                own = replace(prompt.request, id=next(self._ids), task=task)
                transcriber = self._transcriber(request, given, prompt)
                choice = Choice(len(choices), own, prompt, self.tokenizer.vocabulary, transcriber)
                choice.vocabulary = self._plain._vocabulary if grammar or task.thinking else None
                choice.adapter = self.adapter
                if request.resume and (had := request.resume.token_ids[len(choices)]):
                    self.check_tokens(had[: self.context], "resume")
                    keep(_TOKEN_BYTES * len(had))
                    choice.resume(had[: self.context])
                choices.append(choice)
        return choices

    def check_tokens(self, tokens: Iterable[int], field: str) -> None:
        size = self._vocab_size
        if (stray := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise RequestError(
                f"the token id {str(stray)[:40]} in {field} is outside the vocabulary, "
                f"which is 0 to {size - 1}",
                field=field,
            )

    def too_long(self, cause: str) -> RequestError:
        return RequestError(
            f"this model's maximum context length is {self.context} tokens, but {cause}",
            "OUT_OF_RANGE",
            "prompt",
        )

    def _shared_task(self, request: Request, seed: int) -> Generate:
        if not self._model.generates:
            raise RequestError(
                "this model embeds or reranks texts, and cannot generate", "FAILED_PRECONDITION"
            )
        self.check_tokens(request.stop_token_ids, "stop_token_ids")
        self.check_tokens(request.logit_bias, "logit_bias")
        banned = {one: _BANNED for one in self.defaults.suppressed if one < self._vocab_size}
        keep(64 * len(biases := {**request.logit_bias, **banned}))
        return Generate(
            max_tokens=0,
            sampling=replace(self.defaults.sampling, **request.sampling),
            seed=seed - 2**64 if seed >= 2**63 else seed,
            biased_tokens=array("I", biases),
            biases=array("f", biases.values()),
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
        )

    def _prepare(
        self, request: Request, prompt: Prompt, task: Generate, read: ReadImages, tenant: bytes
    ) -> Prepared:
        def encode(shorter: Prompt) -> FilledPrompt:
            return self.encode(shorter, request.add_special_tokens, read, self.context)

        try:
            if request.truncate and isinstance(prompt, Conversation):
                prompt = truncate(prompt, encode, self.context, request.max_tokens)
            filled = encode(prompt)
        except TooManyTokens:
            raise self.too_long(f"the prompt has {size_of(prompt)} characters, far more") from None
        made, hashes = self.engine_request(request, filled, task, tenant)
        most = self._max_tokens(request, len(filled.tokens))
        chat = prompt if isinstance(prompt, Conversation) else None
        end = decode(self.tokenizer.vocabulary, filled.tokens[-_END_TOKENS:]) if chat else ""
        expected = Expectation(self.tokenizer.dialect, chat, end)
        thinking = self._thinking(request, expected, most)
        task = replace(
            task, max_tokens=most, min_tokens=min(request.min_tokens, most), thinking=thinking
        )
        costs = {
            read[one].content.digest + made.namespace: read[one].cost for one in images_of(prompt)
        }
        return Prepared(filled.tokens, expected, made, task, hashes, filled.contents, costs)

    def _max_tokens(self, request: Request, prompt_length: int) -> int:
        room, asked = self.context - prompt_length, request.max_tokens
        if asked is not None and request.min_tokens > asked:
            raise RequestError(f"min_tokens is more than max_tokens, {asked}", field="min_tokens")
        if asked is None or request.fit_max_tokens:
            if not room:
                raise self.too_long(f"the prompt has {prompt_length}, leaving none for an answer")
            usual = self.defaults.max_tokens or request.default_max_tokens or room
            asked = min(room, max(usual, request.min_tokens) if asked is None else asked)
        asked = min(asked, self._settings.max_output_tokens or asked)
        if asked > room:
            raise self.too_long(
                f"the prompt has {prompt_length} and max_tokens asks for {asked} more"
            )
        return asked

    def _thinking(
        self, request: Request, expected: Expectation, most: int
    ) -> ThinkingBudget | None:
        limits = request.thinking_token_budget, self._settings.max_thinking_tokens
        budget = min((one for one in limits if one is not None), default=most)
        if not expected.thinking or budget >= most:
            return None
        _ = self._plain._vocabulary
        closing = self.tokenizer.encode_markup(expected.closing_of_thought)
        return ThinkingBudget(budget, expected.thinking.opener, expected.ends_of_thought, closing)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        vocabulary, ends = self.tokenizer.vocabulary, self.tokenizer.end_tokens
        special = {token for token in vocabulary.special if token < self._vocab_size}
        tokens = list(map(vocabulary.bytes_of, range(self._vocab_size)))
        return Vocabulary(tokens, sorted(special | {*ends}), ends)

    def _transcriber(self, request: Request, given: Prompt, prompt: Prepared) -> Transcriber:
        vocabulary, parser = self.tokenizer.vocabulary, prompt.expected.parser()
        kept = self.tokenizer.dialect.kept if parser else ()
        # Embeddings stand for some text, so an answer's first space is kept.
        before = (
            self.tokenizer.encode("a") if isinstance(given, PromptEmbeddings) else prompt.tokens
        )
        detokenizer = Detokenizer(
            vocabulary,
            after=() if isinstance(given, Conversation) else before,
            keep=kept if request.skip_special_tokens else vocabulary.special,
        )
        return Transcriber(request, detokenizer, parser)


def choose_seed(request: Request) -> int:
    # -1 asks for a random seed, as in vLLM. Ours fit a double, for JavaScript clients.
    return secrets.randbits(48) if request.seed is None or request.seed == -1 else request.seed


def size_of(prompt: Prompt) -> int:
    """In characters or tokens, whichever it has."""
    if isinstance(prompt, TextWithImages):
        return len(prompt.text)
    return prompt.characters if isinstance(prompt, Conversation) else len(prompt)


def size_of_grammar(request: Request) -> int:
    """In characters, roughly, before it is written."""
    first = request.prompts[0]
    tools = first.callable_tools.values() if isinstance(first, Conversation) else ()
    schemas = characters_in([tool.function for tool in tools])
    return min(schemas, MAX_SCHEMA_CHARACTERS) + (
        request.constraint.size if request.constraint else 0
    )
