"""Kimi's vocabulary, against the library that it is made for."""

import base64
import json

import pytest
import tiktoken
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tiktoken._educational import bpe_train
from tiny_models import PROSE

from paddock.contract.errors import PaddockError
from paddock.models.files.tiktoken import make_tokenizer

UPPER, LOWER = (
    rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = "|".join(
    [
        r"[\p{Han}]+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{ENDING}",
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{ENDING}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
TEXT = PROSE + " 你好世界你好 isn't IT'S 12345\n\n   é" * 9


def save(folder, ranks, kind="TikTokenTokenizer"):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    named = {len(ranks) + 1: {"content": "[EOS]"}}
    config = {"tokenizer_class": kind, "added_tokens_decoder": named}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "tiktoken.model"


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    ranks = bpe_train(TEXT, 360, r"\s*\S+", visualise=None)
    ours = make_tokenizer(save(tmp_path_factory.mktemp("kimi"), ranks))
    theirs = tiktoken.Encoding(
        "kimi", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={"[EOS]": len(ranks) + 1}
    )
    return tokenizers.Tokenizer.from_buffer(ours), theirs


@given(st.lists(st.sampled_from([*TEXT.split(), *" \n\t'.世é9Σ", "[EOS]"])).map("".join))
def test_any_text_has_tiktokens_ids(both, text):
    ours, theirs = both
    assert ours.encode(text).ids == (ids := theirs.encode(text, allowed_special="all"))
    assert ours.decode(ids, skip_special_tokens=False) == text


@pytest.mark.parametrize(
    ("ranks", "kind", "cause"),
    [({b"a": 0}, "Other", "'Other' is not supported"), ({b"a": 1}, "TikTokenTokenizer", "ranks")],
)
def test_another_kind_or_a_damaged_file_is_refused(tmp_path, ranks, kind, cause):
    with pytest.raises(PaddockError, match=cause):
        make_tokenizer(save(tmp_path, ranks, kind))
