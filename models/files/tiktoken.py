"""Kimi's checkpoints have a tiktoken vocabulary in place of tokenizer.json."""

import base64

from paddock.contract.errors import PaddockError
from paddock.models.files.held import AnyPath
from paddock.models.files.schema import Schema, blaming
from paddock.models.files.small_files import read_text
from paddock.models.files.word_patterns import STYLES, byte_level

# Ids are set aside for so many special tokens, of which the config names some.
_RESERVED = 256
# A byte-level vocabulary spells these bytes as themselves, and the others from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SPELLING = {byte: 0x100 + n for n, byte in enumerate(sorted({*range(256)} - _PRINTABLE))}


class _Added(Schema):
    content: str


class _Config(Schema):
    tokenizer_class: str = ""
    added_tokens_decoder: dict[int, _Added] = {}  # noqa: RUF012


def make_tokenizer(path: AnyPath) -> bytes:
    """As tokenizer.json. The pattern of the words is in Kimi's code, so no other is read."""
    config = _Config.read(path.parent / "tokenizer_config.json")
    if config.tokenizer_class != "TikTokenTokenizer":
        raise PaddockError(
            f"{path}: the tokenizer class {config.tokenizer_class!r} is not supported"
        )
    with blaming(path):
        lines = map(str.split, filter(str.strip, read_text(path).splitlines()))
        ids = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLING): int(rank)
            for token, rank in lines
        }
        if sorted(ids.values()) != list(range(len(ids))):
            raise ValueError("its ranks are not consecutive")
    # tiktoken joins any two neighbours that make a token, lowest rank first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, min(len(token), 256))
        if token[:cut] in ids and token[cut:] in ids
    ]
    named, reserved = config.added_tokens_decoder, range(len(ids), len(ids) + _RESERVED)
    tokenizer = byte_level(ids, merges, STYLES["kimi-k2"])
    tokenizer.add_special_tokens(
        [named[n].content if n in named else f"<|reserved_token_{n}|>" for n in reserved]
    )
    return tokenizer.to_str().encode()
