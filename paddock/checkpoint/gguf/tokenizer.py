"""Rebuilds a GGUF file's tokenizer for the `tokenizers` library, to give llama.cpp's ids."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from paddock.checkpoint.gguf.header import Header


class _Style(NamedTuple):
    """A GGUF file has only the name of the way that its text is cut into words."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_start: bool = False


def _words(letter: str, digits: str, others: str = "") -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|\p{{N}}{digits}"
        rf"| ?[^\s\p{{L}}{others}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3, _QWEN2 = _words(r"\p{L}", "{1,3}"), _words(r"\p{L}", "")
_STYLES = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), _Style((_LLAMA3,), True, True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Style((_QWEN2,))),
    "qwen35": _Style((_words(r"[\p{L}\p{M}]", "", r"\p{M}"),)),
    "smaug-bpe": _Style((_LLAMA3,)),
    "smollm": _Style((r"\p{N}", _GPT2)),
    "gpt-2": _Style((_GPT2,)),
    "tekken": _Style((_TEKKEN,), True, True),
}
# A file names one end token, and llama.cpp knows the others by their spelling.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "</s>"}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_SPACE = "\u2581"


class StoredTokenizer:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._tokens = self._list("tokens", str)
        self._types = self._list("token_type", int, len(self._tokens))

    def build(self) -> Tokenizer:
        used = len(self._tokens)
        while used and self._types[used - 1] == TokenType.UNUSED:  # these pad the embedding
            used -= 1
        ids = {token: number for number, token in enumerate(self._tokens[:used])}
        match kind := self._get("model"):
            case "gpt2":
                style = _STYLES.get(name := str(self._get("pre")))
                if style is None:
                    raise self._header.error(
                        f"the pre-tokenizer {name!r} is not supported; Paddock has "
                        + ", ".join(_STYLES)
                    )
                tokenizer, adds_start = self._byte_level(ids, style), style.adds_start
            case "llama":
                tokenizer, adds_start = self._sentence_piece(ids), True
            case _:
                raise self._header.error(f"the tokenizer model {kind!r} is not supported")
        tokenizer.add_tokens(
            [
                AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
                for token, kind in zip(self._tokens, self._types, strict=True)
                if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED) and token
            ]
        )
        self._add_ends(tokenizer, adds_start)
        return tokenizer

    def settings(self) -> dict[str, Any]:
        """What tokenizer_config.json would hold."""
        named = {ours: self._id(theirs) for ours, theirs in _NAMED.items()}
        templates = [
            {"name": key.removeprefix("tokenizer.chat_template")[1:] or "default", "template": text}
            for key, text in self._header.values.items()
            if key in ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
        ]
        spelt = {key: self._tokens[token] for key, token in named.items() if token is not None}
        return {**spelt, "chat_template": templates}

    def end_tokens(self) -> list[int]:
        named = {self._id(name) for name in ("eos", "eot", "eom")}
        return [
            number
            for number, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if number in named or (token in _ENDS and kind == TokenType.CONTROL)
        ]

    def _byte_level(self, ids: dict[str, int], style: _Style) -> Tokenizer:
        merges = []
        for merge in self._list("merges", str):
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise self._header.error(f"its tokenizer is corrupt: the merge {merge[:40]!r}")
            merges.append((left, right))
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=style.whole_words))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in style.patterns),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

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
        tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
        starts = bool(self._get("add_space_prefix", True))
        tokenizer.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend(_SPACE)] * starts, normalizers.Replace(" ", _SPACE)]
        )
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * starts])
        return tokenizer

    def _add_ends(self, tokenizer: Tokenizer, adds_start: bool) -> None:
        wanted = {"bos": self._get("add_bos_token", adds_start), "eos": self._get("add_eos_token")}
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
