"""Text and conversations to token ids."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tokenizers

from paddock.checkpoint.files import read_json, read_text
from paddock.errors import PaddockError, RequestError, one_line
from paddock.text.chat_template import ChatTemplate, Message, find_template
from paddock.text.vocabulary import Vocabulary


class Tokenizer:
    def __init__(self, folder: Path) -> None:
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
        template = find_template(folder, config)
        self._template = ChatTemplate(template, named_tokens) if template else None
        self.end_token: int | None = self._tokenizer.token_to_id(named_tokens.get("eos_token", ""))

        added = self._tokenizer.get_added_tokens_decoder()
        special = {token_id: token.content for token_id, token in added.items() if token.special}
        longest_first = sorted(special.values(), key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.vocabulary = Vocabulary(self._tokenizer, frozenset(special))

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @cached_property
    def longest_token(self) -> int:
        """In characters: with it, an absurdly long prompt can be refused without tokenizing."""
        return max(map(len, self._tokenizer.get_vocab()))

    def encode(self, text: str) -> list[int]:
        """A raw prompt: special tokens are parsed, and the model's own are put in front."""
        ids = _encode(self._tokenizer, text, add_special_tokens=True)
        # A prompt that spells out the beginning-of-text token must not get it twice.
        if len(ids) > 1 and ids[0] == ids[1] and _encode(self._tokenizer, "", True)[:1] == ids[:1]:
            return ids[1:]
        return ids

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Only the template can write a special token; one spelt out in a message stays text."""
        if self._template is None:
            raise RequestError(
                "this model has no chat template; send a plain prompt instead", field="messages"
            )
        mark, hidden = secrets.token_hex(16), list[str]()

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{mark}{len(hidden) - 1}{mark}"

        text = self._template.render(
            [
                {key: self._special_pattern.sub(hide, value) for key, value in message.items()}
                for message in messages
            ]
        )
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

    @cached_property
    def _plain_tokenizer(self) -> tokenizers.Tokenizer:
        """A copy that treats special tokens as text; other threads are using the original."""
        plain = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        plain.encode_special_tokens = True
        return plain


def _encode(
    tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
) -> list[int]:
    # Unlike encode(), the batch call releases the GIL.
    [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)
