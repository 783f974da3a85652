"""Turns a request's prompts into what workers are sent, and the choices that take the answers."""

import itertools
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from paddock.block_hash import extend_hashes
from paddock.checkpoint.generation_defaults import read_generation_defaults
from paddock.controller.deployment import Deployment
from paddock.controller.generation.choice import Choice
from paddock.controller.generation.orders import Orders
from paddock.controller.generation.pictures import PictureReader, ReadPictures
from paddock.controller.generation.prompt_embeddings import PromptEmbeddings
from paddock.controller.generation.request import Prompt, Request, pictures_of
from paddock.controller.generation.transcriber import Transcriber
from paddock.errors import PaddockError, RequestError
from paddock.inserts import FilledPrompt, from_embeddings, with_pictures
from paddock.pictures.picture import PicturedText
from paddock.proto import worker_pb2 as pb
from paddock.text.answers.compiling import find_fault
from paddock.text.conversation import Conversation
from paddock.text.detokenizer import Detokenizer, decode
from paddock.text.tokenizer import Tokenizer

# Enough of a prompt's end to tell whether it has opened or closed a thought.
_END_TOKENS = 16


class Prepared(NamedTuple):
    tokens: list[int]
    end: str
    order: pb.Request
    hashes: list[bytes]
    contents: Sequence[pb.Content]
    encoder_costs: dict[bytes, int]


class Preparer:
    """None of it waits for anything, so it serves an engine in the same process too."""

    def __init__(self, deployment: Deployment) -> None:
        folder, self._settings = deployment.checkpoint.folder, deployment.settings
        self._config = deployment.checkpoint.config
        self.deployment = deployment
        self.model_name = deployment.model_name
        self.max_model_len = deployment.max_model_len
        self.vocab_size = self._config.vocab_size
        self.pictures = PictureReader(deployment)
        placeholder = self.pictures.placeholder
        self.tokenizer = Tokenizer(folder, self._settings.chat_options, placeholder)
        self._placeholder_token = self.tokenizer.encode(placeholder or "", False)
        if placeholder and len(self._placeholder_token) != 1:
            raise PaddockError(f"the tokenizer in {folder} has no token {placeholder}")
        defaults = read_generation_defaults(folder)
        ends = {*defaults.end_tokens, self.tokenizer.end_token}
        self.end_tokens = sorted(end for end in ends if end is not None and end < self.vocab_size)
        self._orders = Orders(deployment, defaults, self.end_tokens)
        self._ids = itertools.count(1)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise RequestError(
                f"the model {name[:200]!r} is not served here; this server has {self.model_name!r}",
                "NOT_FOUND",
                "model",
            )

    def encode(self, prompt: Prompt, add_special_tokens: bool, read: ReadPictures) -> FilledPrompt:
        if isinstance(prompt, list):
            return FilledPrompt(prompt)
        if isinstance(prompt, str):
            return FilledPrompt(self.tokenizer.encode(prompt, add_special_tokens))
        if isinstance(prompt, PromptEmbeddings):
            if self._config.layer_input_size:
                raise RequestError("this model's layers need token ids", field="prompt_embeds")
            return from_embeddings(prompt.rows(self._config.hidden_size))
        pictures = [read[picture] for picture in pictures_of(prompt)]
        spellings = [picture.spelling for picture in pictures]
        if isinstance(prompt, Conversation):
            tokens = self.tokenizer.encode_chat(prompt, spellings)
        else:
            text = self.tokenizer.spell_out_pictures(prompt.text, spellings, "the prompt")
            tokens = self.tokenizer.encode(text, add_special_tokens)
        if not pictures:
            return FilledPrompt(tokens)
        contents, tiles = [one.content for one in pictures], [one.tiles for one in pictures]
        return with_pictures(tokens, self._placeholder_token[0], contents, tiles)

    def prepare_prompts(self, request: Request, seed: int, read: ReadPictures) -> list[Prepared]:
        return [self._prepare_prompt(request, prompt, seed, read) for prompt in request.prompts]

    def add_grammar(self, request: Request, prompts: list[Prepared]) -> None:
        """For a request that has one. It may take long."""
        first, constraint = request.prompts[0], request.constraint
        chat = first if isinstance(first, Conversation) else None
        field = constraint.field if constraint else "tools"
        if not self.end_tokens:
            raise RequestError(f"{field} needs a model with an end-of-text token", field=field)
        grammar = self.tokenizer.dialect.grammar(constraint, chat, prompts[0].end)
        if fault := find_fault(grammar):
            raise RequestError(f"{field} cannot be enforced: {fault}", field=field)
        for prompt in prompts:
            prompt.order.grammar = grammar
            prompt.order.stop_tokens.extend(self.end_tokens)  # nothing can follow its end
        _ = self._vocabulary

    def choices(self, request: Request, prompts: list[Prepared]) -> list[Choice]:
        choices: list[Choice] = []
        for given, prompt in zip(request.prompts, prompts, strict=True):
            for _ in range(request.n):
                choice = self._choice(len(choices), request, given, prompt)
                choice.vocabulary = self._vocabulary if prompt.order.grammar else None
                choice.contents, choice.encoder_costs = prompt.contents, prompt.encoder_costs
                choices.append(choice)
        return choices

    def _prepare_prompt(
        self, request: Request, prompt: Prompt, seed: int, read: ReadPictures
    ) -> Prepared:
        size, limit = size_of(prompt), self.max_model_len
        is_text = not isinstance(prompt, list | PromptEmbeddings)
        if is_text and size > limit and size > limit * self.tokenizer.longest_token:
            raise self._orders.too_long(f"the prompt has {size} characters, far more")
        tokens, inserts, contents = self.encode(prompt, request.add_special_tokens, read)
        order, hashes = self._orders.make(request, tokens, seed), list[bytes]()
        order.inserts.extend(inserts)
        if self._settings.enable_prefix_caching:
            extend_hashes(hashes, tokens, self._settings.block_size, order.cache_salt, inserts)
        is_chat = isinstance(prompt, Conversation)
        end = decode(self.tokenizer.vocabulary, tokens[-_END_TOKENS:]) if is_chat else ""
        costs = {
            read[one].content.digest + order.cache_salt: read[one].tiles * self.pictures.tile_cost
            for one in pictures_of(prompt)
        }
        return Prepared(tokens, end, order, hashes, contents, costs)

    @cached_property
    def _vocabulary(self) -> pb.Vocabulary:
        """What a worker needs in order to follow a grammar."""
        vocabulary = self.tokenizer.vocabulary
        tokens = list(map(vocabulary.bytes_of, range(self.vocab_size)))
        special = {token for token in vocabulary.special if token < self.vocab_size}
        return pb.Vocabulary(
            tokens=tokens, special=special | {*self.end_tokens}, end=self.end_tokens
        )

    def _choice(self, index: int, request: Request, given: Prompt, prompt: Prepared) -> Choice:
        order = pb.Request()
        order.CopyFrom(prompt.order)
        order.id, order.sampling.choice = next(self._ids), index % request.n
        vocabulary, dialect = self.tokenizer.vocabulary, self.tokenizer.dialect
        is_chat = isinstance(given, Conversation)
        parser = dialect.parser(given, prompt.end) if isinstance(given, Conversation) else None
        kept = dialect.markers if parser else ()
        # Embeddings stand for some text, so an answer's first space is kept.
        before = (
            self.tokenizer.encode("a") if isinstance(given, PromptEmbeddings) else prompt.tokens
        )
        detokenizer = Detokenizer(
            vocabulary,
            after=() if is_chat else before,
            keep=kept if request.skip_special_tokens else vocabulary.special,
        )
        transcriber = Transcriber(request, detokenizer, parser)
        return Choice(index, order, prompt.hashes, vocabulary, transcriber)


def choose_seed(request: Request) -> int:
    # -1 asks for a random seed, as in vLLM. Ours fit a double, for JavaScript clients.
    return secrets.randbits(48) if request.seed is None or request.seed == -1 else request.seed


def size_of(prompt: Prompt) -> int:
    """In characters or tokens, whichever it has."""
    if isinstance(prompt, PicturedText):
        return len(prompt.text)
    return prompt.characters if isinstance(prompt, Conversation) else len(prompt)
