"""How byte-level tokenizers cut text into words, for files that have only the name of the way."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"


class Style(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_start: bool = False


def _words(letter: str, digits: str, others: str = "") -> str:
    signs = rf" ?[^\s\p{{L}}{others}\p{{N}}]+[\r\n]*"
    return rf"{_ENDINGS}|{_LEAD}{letter}+|\p{{N}}{digits}|{signs}|{_SPACES}"


def _cased_words(ending: str, digits: str, after_signs: str, but: str = "") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    return (
        rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
        rf"|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{_SPACES}"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = _words(r"\p{L}", "{1,3}"), _words(r"\p{L}", "")
_KIMI = r"\p{Han}+|" + _cased_words(f"{_ENDINGS}?", "{1,3}", "", r"&&[^\p{Han}]")
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
# By llama.cpp's names.
STYLES = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), Style((_LLAMA3,), True, True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Style((_QWEN2,))),
    "qwen35": Style((_words(r"[\p{L}\p{M}]", "", r"\p{M}"),)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Style((_LLAMA3,))),
    "glm4": Style((_LLAMA3,), True),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Style((r"\p{N}", _GPT2))),
    "gpt-2": Style((_GPT2,)),
    **dict.fromkeys(("tekken", "pixtral"), Style((_cased_words("", "", "/"),), True, True)),
    **dict.fromkeys(
        ("gpt-4o", "llama4", "minimax-m2"), Style((_cased_words(f"{_ENDINGS}?", "{1,3}", "/"),))
    ),
    "deepseek-v3": Style(_DEEPSEEK),
    "kimi-k2": Style((_KIMI,), True),
}


def byte_level(ids: dict[str, int], merges: Sequence[tuple[str, str]], style: Style) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, list(merges), ignore_merges=style.whole_words))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in style.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
