"""Text and conversations to token ids."""

import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tokenizers

from paddock.contract.errors import RequestError
from paddock.limits.budget import holding, keep
from paddock.models.files.held import AnyPath
from paddock.models.files.small_files import read_json
from paddock.text.answers.dialect import Dialect
from paddock.text.chats.prompter import Prompter
from paddock.text.chats.template import ChatTemplate, find_templates
from paddock.text.conversation import ChatOptions, Conversation, Message, Tool
from paddock.text.markers import Markers
from paddock.text.tokenizer_files import read_named_tokens, read_tokenizer
from paddock.text.vocabulary import Vocabulary
from paddock.text.windows import stretches

# A rendered text is copied a few times, and a character may take four bytes.
BYTES_PER_CHARACTER = 12


class Tokenizer:
    def __init__(
        self,
        folder: AnyPath,
        options: ChatOptions | None = None,
        placeholder: str | None = None,
        vocab_size: int = sys.maxsize,
        end_tokens: Collection[int] = (),
    ) -> None:
        """A model that sees images has a `placeholder`, which its template writes for each.

        `vocab_size` and `end_tokens` are the model's, which may differ from the tokenizer's.
        """
        self._placeholder = placeholder
        options = options or ChatOptions()
        config = read_json(folder / "tokenizer_config.json", optional=True)
        named_tokens = read_named_tokens(folder, config)
        self._tokenizer = read_tokenizer(folder, config, named_tokens)
        sources = options.templates or find_templates(folder, config)
        self.named_tokens = named_tokens
        self.chat_template = sources.get("default")
        self.end_token: int | None = self._tokenizer.token_to_id(named_tokens.get("eos_token", ""))

        added = self._tokenizer.get_added_tokens_decoder()
        special = {token_id: token.content for token_id, token in added.items() if token.special}
        self.vocabulary = Vocabulary(self._tokenizer, frozenset(special))
        every_end = {*end_tokens, self.end_token}
        self.end_tokens = sorted(end for end in every_end if end is not None and end < vocab_size)
        ends = set(filter(None, map(self._tokenizer.id_to_token, self.end_tokens)))
        spellings = {token.content for token in added.values()}
        self._prompter = prompter = Prompter(
            {"default": "", **sources}, named_tokens, spellings, ends, options
        )
        self.dialect = Dialect(
            prompter.style, {text: n for n, text in special.items() if n < vocab_size}, ends
        )
        self._markers = Markers(
            self._tokenizer,
            "".join(sources.values()),
            self.dialect.markers | prompter.markers,
            self.dialect.markers - prompter.turn_markers,
        )
        # A list of ids then costs 8 bytes a token, and not 40.
        size = max([self._tokenizer.get_vocab_size(), *(token + 1 for token in added)])
        self._ids = list(range(max([size, *(token + 1 for token in self._markers.true_ids)])))
        self._plain_ids = [self._markers.true_ids.get(token, token) for token in self._ids]
        self._frames = {count: _frame(self._tokenizer, count) for count in (1, 2)}
        self._types_pairs = any(self._tokenizer.encode("a", "a").type_ids)
        # llama.cpp adds it even if the template does not.
        start = self._tokenizer.token_to_id(named_tokens.get("bos_token", ""))
        self._chat_start = (
            [start] if config.get("chat_starts_with_bos") and start is not None else []
        )

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def encode(
        self, text: str, add_special_tokens: bool = True, most: int | None = None
    ) -> list[int]:
        """A raw prompt: special tokens are parsed, and the model's own are put in front.

        Here and below, a text that is far over `most` raises TooManyTokens before its end is read.
        """
        ids = self._encode(text, most)
        if add_special_tokens:
            before, after = self._frames[1]
            # A prompt that spells out the beginning-of-text token must not get it twice.
            ids[:0] = before[1:] if len(before) == 1 and ids[:1] == before else before
            ids += after
        return ids

    def encode_markup(self, text: str) -> list[int]:
        """As it stands in the middle of a text, where SentencePiece puts no space before it."""
        tokens = self._encode(text, None)
        is_padded = len(tokens) > 1 and self.vocabulary.bytes_of(tokens[0]) == b" "
        return tokens[is_padded:]

    def spell_out_images(self, text: str, spellings: Sequence[str], whose: str) -> str:
        first, *rest = text.split(self._placeholder) if spellings else [text]
        if len(rest) != len(spellings):
            raise RequestError(
                f"{whose} must have {self._placeholder} once for each image, but has "
                f"{len(rest)} for {len(spellings)}",
                field="messages",
            )
        return first + "".join(map(str.__add__, spellings, rest))

    def encode_chat(
        self, chat: Conversation, image_spellings: Sequence[str] = (), most: int | None = None
    ) -> list[int]:
        """Only the template can write a marker; one spelt out in a message stays text."""
        if self.chat_template is None:
            raise RequestError(
                "this model has no chat template; send a plain prompt instead", field="messages"
            )
        with holding(BYTES_PER_CHARACTER * chat.characters):
            text = self._render(self._hide_markers(chat))
            text = self.spell_out_images(text, image_spellings, "what the chat template writes")
            ids = self._encode_rendered(text, most)
        if ids[:1] != self._chat_start:
            ids[:0] = self._chat_start
        return ids

    def encode_filled(
        self, template: ChatTemplate, variables: Mapping[str, Any], most: int | None = None
    ) -> list[int]:
        """The same, for a template that is not a chat's."""
        text = template.render(_map_strings(self._markers.hide, variables))
        return self._encode_rendered(text, most)

    def encode_plainly(self, texts: Sequence[str], most: int | None = None) -> list[int]:
        """One text or a pair, with the model's special tokens around and none parsed within."""
        first, *rest = self._frames[len(texts)]
        ids = list(first)
        for text, after in zip(texts, rest, strict=True):
            ids += self._encode(text, most, self._spells_special(text)) + after
        return ids

    def second_text(self, pair: list[int]) -> int:
        """Where the tokens of the second type start, as in BERT. Otherwise 0."""
        before, between, _ = self._frames[2]
        if not (self._types_pairs and between and between[0] in pair[len(before) :]):
            return 0
        return pair.index(between[0], len(before)) + len(between)

    def shorten(self, text: str, tokens: int) -> str:
        """To so many of the first tokens that `encode_plainly` gives it."""
        tokenizer = self._markers.plain if self._spells_special(text) else self._tokenizer
        for stretch in stretches(tokenizer, text):
            if stretch.first + tokens < stretch.last:
                return text[: stretch.span(stretch.first + tokens)[0]]
            tokens -= stretch.last - stretch.first
        return text

    def _spells_special(self, text: str) -> bool:
        return any(self._markers.special.find(text))

    def _encode_rendered(self, text: str, most: int | None) -> list[int]:
        text, is_plain = self._markers.reveal(text)
        return self._encode(text, most, is_plain)

    def _encode(self, text: str, most: int | None, is_plain: bool = False) -> list[int]:
        tokenizer = self._markers.plain if is_plain else self._tokenizer
        ids, shared = list[int](), self._plain_ids if is_plain else self._ids
        for stretch in stretches(tokenizer, text, most):
            keep(10 * (stretch.last - stretch.first))
            ids += map(shared.__getitem__, stretch.ids)
        return ids

    def _hide_markers(self, chat: Conversation) -> Conversation:
        hide = self._markers.hide

        def hide_in(message: Message) -> Message:
            in_content = self._markers.hide_in_answer if message["role"] == "assistant" else hide
            others = _map_strings(hide, {**message, "content": ""})
            return {**others, "content": in_content(message["content"])}

        return replace(
            chat,
            messages=list(map(hide_in, chat.messages)),
            tools=[Tool(_map_strings(hide, tool.function)) for tool in chat.tools],
            template_kwargs=_map_strings(hide, chat.template_kwargs),
        )

    def _render(self, chat: Conversation) -> str:
        def show_images(turns: list[Message]) -> list[Message]:
            return [{**one, "content": self._show_images(one["content"], chat)} for one in turns]

        return self._prompter.render(chat, show_images if self._placeholder else list)

    def _show_images(self, content: str, chat: Conversation) -> str | list[dict[str, str]]:
        """A template that knows of images wants a list of parts, even for text alone."""
        marks = "|".join(image.mark for image in chat.images)
        texts = re.split(marks, content) if marks else [content]
        if not re.search("""['"]image['"]""", self.chat_template or ""):
            return (self._placeholder or "").join(texts)
        parts = []
        for index, text in enumerate(texts):
            parts += [{"type": "image"}] if index else []
            parts += [{"type": "text", "text": text}] if text or len(texts) == 1 else []
        return parts


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A copy of some JSON, with every string changed, keys too."""
    if isinstance(value, Mapping):
        return {change(key): _map_strings(change, inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value


def _frame(tokenizer: tokenizers.Tokenizer, texts: int) -> list[list[int]]:
    """The special tokens that go before, between and after so many texts."""
    sample = tokenizer.encode(*"a" * texts)
    frame: list[list[int]] = [[] for _ in range(texts + 1)]
    place = 0
    for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
        if text is None:
            frame[place].append(token)
        else:
            place = text + 1
    return frame
