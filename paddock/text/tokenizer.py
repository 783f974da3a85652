"""Text and conversations to token ids."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from paddock.checkpoint.files import read_json, read_text
from paddock.errors import PaddockError, RequestError, one_line
from paddock.text.answers.dialect import Dialect
from paddock.text.chat_template import ChatTemplate, find_templates
from paddock.text.conversation import ChatOptions, Conversation
from paddock.text.vocabulary import Vocabulary


class Tokenizer:
    def __init__(
        self, folder: Path, options: ChatOptions | None = None, placeholder: str | None = None
    ) -> None:
        """A model that sees pictures has a `placeholder`, which its template writes for each."""
        self._placeholder = placeholder
        options = options or ChatOptions()
        source = read_text(folder / "tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise PaddockError(
                f"{folder / 'tokenizer.json'} is broken: {one_line(error)}"
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        config = read_json(folder / "tokenizer_config.json", optional=True)
        named_tokens = {}
        for settings in (read_json(folder / "special_tokens_map.json", optional=True), config):
            for key, stored in settings.items():
                token = stored.get("content") if isinstance(stored, dict) else stored
                if key.endswith("_token") and isinstance(token, str):
                    named_tokens[key] = token
        sources = {"default": options.template} if options.template else None
        sources = sources or find_templates(folder, config)
        self._templates = {
            name: ChatTemplate(sources[name], {**named_tokens, **options.template_kwargs})
            for name in sources.keys() & {"default", "tool_use"}
        }
        self.named_tokens = named_tokens
        self.chat_template = sources.get("default")
        self.end_token: int | None = self._tokenizer.token_to_id(named_tokens.get("eos_token", ""))

        added = self._tokenizer.get_added_tokens_decoder()
        special = {token_id: token.content for token_id, token in added.items() if token.special}
        longest_first = sorted(special.values(), key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.vocabulary = Vocabulary(self._tokenizer, frozenset(special))
        self.dialect = Dialect(
            sources.get("tool_use") or sources.get("default", ""),
            {text: token for token, text in special.items()},
            options.tool_form,
            options.thinking_form,
        )

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    @cached_property
    def longest_token(self) -> int:
        """In characters: with it, an absurdly long prompt can be refused without tokenizing."""
        return max(map(len, self._tokenizer.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt: special tokens are parsed, and the model's own are put in front."""
        ids = _encode(self._tokenizer, text, add_special_tokens)
        # A prompt that spells out the beginning-of-text token must not get it twice.
        is_doubled = add_special_tokens and len(ids) > 1 and ids[0] == ids[1]
        return ids[1:] if is_doubled and _encode(self._tokenizer, "", True)[:1] == ids[:1] else ids

    def spell_out_pictures(self, text: str, spellings: Sequence[str], whose: str) -> str:
        first, *rest = text.split(self._placeholder) if spellings else [text]
        if len(rest) != len(spellings):
            raise RequestError(
                f"{whose} must have {self._placeholder} once for each picture, but has "
                f"{len(rest)} for {len(spellings)}",
                field="messages",
            )
        return first + "".join(map(str.__add__, spellings, rest))

    def encode_chat(self, chat: Conversation, picture_spellings: Sequence[str] = ()) -> list[int]:
        """Only the template can write a special token; one spelt out in a message stays text."""
        if self.chat_template is None:
            raise RequestError(
                "this model has no chat template; send a plain prompt instead", field="messages"
            )

        def render(protect: Callable[[str], str], mark: str) -> str:
            text = self._render(chat, protect, mark)
            return self.spell_out_pictures(text, picture_spellings, "what the chat template writes")

        return self._encode_rendered(render)

    def encode_filled(self, template: ChatTemplate, variables: Mapping[str, Any]) -> list[int]:
        """The same, for a template that is not a chat's."""
        return self._encode_rendered(
            lambda protect, _: template.render(_map_strings(protect, variables))
        )

    def encode_plainly(self, text: str, second: str | None = None) -> tokenizers.Encoding:
        """With the model's own special tokens around it, and none parsed within."""
        spells_one = any(self._special_pattern.search(one) for one in (text, second or ""))
        tokenizer = self._plain_tokenizer if spells_one else self._tokenizer
        [encoding] = tokenizer.encode_batch([text if second is None else (text, second)])
        return encoding

    def _encode_rendered(self, render: Callable[[Callable[[str], str], str], str]) -> list[int]:
        mark, hidden = secrets.token_hex(16), list[str]()

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{mark}{len(hidden) - 1}{mark}"

        text = render(lambda given: self._special_pattern.sub(hide, given), mark)
        if not hidden:
            return _encode(self._tokenizer, text)

        ids: list[int] = []
        for index, piece in enumerate(re.split(f"({self._special_pattern.pattern})", text)):
            if index % 2:
                ids += _encode(self._tokenizer, piece)
            else:
                piece = re.sub(rf"{mark}(\d+){mark}", lambda match: hidden[int(match[1])], piece)
                ids += _encode(self._plain_tokenizer, piece)
        return ids

    def _render(self, chat: Conversation, protect: Callable[[str], str], mark: str) -> str:
        messages, tools = self.dialect.adapt(chat)
        messages = [{key: one[key] for key in one if key != "pictures"} for one in messages]
        variables = _map_strings(
            protect, {**chat.template_kwargs, "messages": messages, "tools": tools}
        )
        template = self._templates.get("tool_use" if tools else "", self._templates["default"])
        end = f"end{mark}end"
        if chat.continue_final_message:
            variables["messages"][-1]["content"] += end
        if self._placeholder:
            for message in variables["messages"]:
                message["content"] = self._show_pictures(message["content"], chat)
        if not chat.continue_final_message:
            return template.render(
                variables | {"add_generation_prompt": chat.add_generation_prompt}
            )
        text, found, _ = template.render(variables | {"add_generation_prompt": False}).partition(
            end
        )
        if not found:
            raise RequestError(
                "the chat template leaves out the last message, so it cannot be continued",
                field="continue_final_message",
            )
        return text

    def _show_pictures(self, content: str, chat: Conversation) -> str | list[dict[str, str]]:
        """A template that knows of pictures wants a list of parts, even for text alone."""
        marks = "|".join(picture.mark for picture in chat.pictures)
        texts = re.split(marks, content) if marks else [content]
        if not re.search("""['"]image['"]""", self.chat_template or ""):
            return (self._placeholder or "").join(texts)
        parts = []
        for index, text in enumerate(texts):
            parts += [{"type": "image"}] if index else []
            parts += [{"type": "text", "text": text}] if text or len(texts) == 1 else []
        return parts

    @cached_property
    def _plain_tokenizer(self) -> tokenizers.Tokenizer:
        """A copy that treats special tokens as text; other threads are using the original."""
        plain = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        plain.encode_special_tokens = True
        return plain


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A copy of some JSON, with every string changed, keys too."""
    if isinstance(value, Mapping):
        return {change(key): _map_strings(change, inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value


def _encode(
    tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
) -> list[int]:
    # Unlike encode(), the batch call releases the GIL.
    [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)
