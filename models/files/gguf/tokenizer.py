"""Rebuilds a GGUF file's tokenizer for the `tokenizers` library, to give llama.cpp's ids."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from tokenizers.processors import TemplateProcessing

from paddock.models.files.gguf.header import Header
from paddock.models.files.gguf.markers import find_markers
from paddock.models.files.word_patterns import STYLES, Style, byte_level

_NAMED = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_SPACE = "\u2581"
# A file may have this name in place of the template.
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _with_marked_spaces(
    ids: dict[str, int], merges: list[tuple[str, str]], starts: bool
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * starts, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * starts])
    return tokenizer


class StoredTokenizer:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._tokens = self._list("tokens", str)
        self._types = [int(TokenType.NORMAL)] * len(self._tokens)
        if self._get("token_type") is not None:
            self._types = self._list("token_type", int, len(self._tokens))
        ids = {token: number for number, token in enumerate(self._tokens)}
        controls, self._ends = find_markers(ids, self._id)
        for number in controls:
            self._types[number] = TokenType.CONTROL

    def build(self) -> Tokenizer:
        used = len(self._tokens)
        while used and self._types[used - 1] == TokenType.UNUSED:  # these pad the embedding
            used -= 1
        ids = {token: number for number, token in enumerate(self._tokens[:used])}
        match kind := self._get("model"):
            case "gpt2":
                style = STYLES.get(name := str(self._get("pre")))
                if style is None:
                    raise self._header.error(
                        f"the pre-tokenizer {name!r} is not supported; Paddock has "
                        + ", ".join(STYLES)
                    )
                tokenizer = byte_level(ids, self._merges(ids), style)
            case "llama":
                tokenizer = self._sentence_piece(ids)
            case "gemma4":
                tokenizer = _with_marked_spaces(ids, self._merges(ids), starts=False)
            case _:
                raise self._header.error(f"the tokenizer model {kind!r} is not supported")
        tokenizer.add_tokens(
            [
                self._added(token, kind)
                for token, kind in zip(self._tokens, self._types, strict=True)
                if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED) and token
            ]
        )
        self._add_ends(tokenizer)
        return tokenizer

    def settings(self) -> dict[str, Any]:
        """What tokenizer_config.json would hold."""
        named = {ours: self._id(theirs) for ours, theirs in _NAMED.items()}
        spelt = {key: self._tokens[token] for key, token in named.items() if token is not None}
        default = self._header.values.get("tokenizer.chat_template")
        for_tools = self._header.values.get("tokenizer.chat_template.tool_use")
        if default in (None, "", "chatml"):
            default = for_tools or (default and _CHATML)
        templates = [{"name": "default", "template": default}]
        templates += [{"name": "tool_use", "template": for_tools}] if for_tools else []
        # Unlike transformers, llama.cpp starts a chat as it starts any other text.
        return {**spelt, "chat_template": templates, "chat_starts_with_bos": self._adds_start()}

    def end_tokens(self) -> list[int]:
        return sorted(self._ends)

    def _merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        merges = []
        for merge in self._list("merges", str):
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise self._header.error(f"its tokenizer is corrupt: the merge {merge[:40]!r}")
            merges.append((left, right))
        return merges

    def _sentence_piece(self, ids: dict[str, int]) -> Tokenizer:
        """It joins any two neighbours that make a token, best score first."""
        scores = self._list("scores", float, len(self._tokens))
        ordinary = [
            token for token, number in ids.items() if self._types[number] == TokenType.NORMAL
        ]
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(ordinary, key=lambda token: -scores[ids[token]])
            for cut in range(min(len(token), 256) - 1, 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]
        return _with_marked_spaces(ids, merges, bool(self._get("add_space_prefix", True)))

    def _added(self, token: str, kind: int) -> AddedToken:
        # Phi-3 is sometimes filed under Llama, and its markers take in the spaces after them.
        is_phi = re.search("(?i)phi-?3", str(self._header.values.get("general.name")))
        strips = bool(is_phi) and token not in ("<unk>", "<s>", "<|endoftext|>")
        is_special = kind != TokenType.USER_DEFINED
        return AddedToken(token, rstrip=strips, normalized=False, special=is_special)

    def _adds_start(self) -> bool:
        style = STYLES.get(str(self._get("pre")), Style(()))
        usual = self._get("model") == "llama" or style.adds_start
        is_wanted = self._get("model") == "gemma4" or self._get("add_bos_token", usual)
        return bool(is_wanted) and self._id("bos") is not None

    def _add_ends(self, tokenizer: Tokenizer) -> None:
        wanted = {"bos": self._adds_start(), "eos": self._get("add_eos_token")}
        ends = {
            name: token for name in wanted if wanted[name] and (token := self._id(name)) is not None
        }
        if ends:
            tokenizer.post_processor = TemplateProcessing(
                single=[piece for piece in ("bos", "$A", "eos") if piece in ends or piece == "$A"],
                special_tokens=[
                    {"id": name, "ids": [token], "tokens": [self._tokens[token]]}
                    for name, token in ends.items()
                ],
            )

    def _get(self, name: str, default: Any = None) -> Any:
        return self._header.values.get(f"tokenizer.ggml.{name}", default)

    def _id(self, name: str) -> int | None:
        # Llama 2's files may leave out what SentencePiece always has.
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._get("model") == "llama" else {}
        token = self._get(f"{name}_token_id", usual.get(name))
        return token if type(token) is int and 0 <= token < len(self._tokens) else None

    def _list(self, name: str, kind: type, length: int | None = None) -> list[Any]:
        items = self._get(name)
        is_list = isinstance(items, list) and all(type(item) is kind for item in items[:1])
        if not is_list or length not in (None, len(items)):
            raise self._header.error(f"tokenizer.ggml.{name} is missing or does not fit")
        return list(items)
