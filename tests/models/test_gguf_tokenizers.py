"""Tokenizers and chat templates, as GGUF files store them."""

import json

import gguf
import pytest
import tokenizers
from gguf_files import convert, write_gguf
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import END, PROSE, TEMPLATE, VOCAB_SIZE

from paddock.models.checkpoint import Checkpoint
from paddock.models.files.gguf.header import Header
from paddock.models.files.gguf.tokenizer import StoredTokenizer
from paddock.models.files.hub.locate import locate
from paddock.models.generation_defaults import read_generation_defaults
from paddock.text.conversation import Conversation
from paddock.text.tokenizer import Tokenizer

CHAT = "tokenizer.chat_template"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, *convert(folder, "llama3")


def folder_of(tmp_path, values, tensors):
    file = write_gguf(tmp_path / "model.gguf", values, tensors)
    return Checkpoint.open(locate(str(file))).folder


def test_smollm2s_tokenizer_is_rebuilt(real_model):
    original = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    stored = json.loads(original.to_str())["model"]
    special = original.get_added_tokens_decoder()
    values = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": sorted(stored["vocab"], key=stored["vocab"].get),
        "token_type": [3 if number in special else 1 for number in range(len(stored["vocab"]))],
        "merges": [" ".join(pair) for pair in stored["merges"]],
    }
    rebuilt = rebuild(values)

    @given(
        st.lists(
            st.text() | st.sampled_from([PROSE[:99], "  ", "\n\n", "'s", "2024", "<|im_end|>"])
        )
    )
    def check(pieces):
        assert rebuilt.encode("".join(pieces)).ids == original.encode("".join(pieces)).ids

    check()


def rebuild(values, name="tiny"):
    named = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return StoredTokenizer(Header("tokenizer", named | {"general.name": name}, {})).build()


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -2.0, "▁a": -4.0}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    kinds, scores = [2, 3, 3, 6, 6] + [1] * 7, [0.0] * 5 + list(pieces.values())
    values = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": scores}
    tokenizer = rebuild(values)
    ids = tokenizer.encode("abc abé").ids
    assert [tokens[one] for one in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "abc abé"
    assert rebuild(values, "Phi3").encode("</s> a").ids == tokenizer.encode("</s>a").ids
    assert tokenizer.encode("</s> a").ids != tokenizer.encode("</s>a").ids


def with_tokens(values, **types):
    """Puts each token, with its type, in the place of one that pads the embedding."""
    tokens, kinds = (list(values[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    for spare, (text, kind) in enumerate(types.items(), VOCAB_SIZE - 3):
        place = tokens.index(text) if text in tokens else spare
        tokens[place], kinds[place] = text, gguf.TokenType[kind]
    return values | {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds}


@pytest.mark.parametrize(
    ("types", "ends"),
    [
        ({"<|im_end|>": "NORMAL"}, set()),
        ({"<|im_end|>": "USER_DEFINED"}, set()),
        (
            {"<end_of_turn>": "NORMAL", "<|file_sep|>": "USER_DEFINED", "<|fim_prefix|>": "NORMAL"},
            {"<end_of_turn>", "<|file_sep|>"},
        ),
        (
            dict.fromkeys(("<|end|>", "<|call|>", "<|return|>"), "CONTROL"),
            {"<|call|>", "<|return|>"},
        ),
    ],
)
def test_a_marker_is_known_by_its_spelling_whatever_its_type(llama, tmp_path, types, ends):
    _, values, tensors = llama
    values = with_tokens(values, **types) | {"tokenizer.ggml.eos_token_id": 0}
    folder = folder_of(tmp_path, values, tensors)
    tokens, tokenizer = values["tokenizer.ggml.tokens"], Tokenizer(folder)
    found = {tokens[one] for one in read_generation_defaults(folder).end_tokens}
    assert found == {"<|endoftext|>", "<|im_end|>", *ends}
    for text in types:
        assert tokenizer.encode(text) == [tokens.index(text)]
    chat = Conversation([{"role": "user", "content": "a <|im_end|> b"}])
    assert tokenizer.encode_chat(chat).count(END) == 1


@pytest.mark.parametrize(
    ("changes", "starts"),
    [
        ({"tokenizer.ggml.add_bos_token": True}, 1),
        ({"tokenizer.ggml.pre": "llama-bpe"}, 1),
        ({"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.add_bos_token": False}, 0),
        ({"tokenizer.ggml.add_bos_token": True, CHAT: "{{ bos_token }}" + TEMPLATE}, 1),
        ({CHAT: "chatml"}, 0),
        ({CHAT: None, f"{CHAT}.tool_use": TEMPLATE}, 0),
    ],
)
def test_a_chat_starts_as_llama_cpp_starts_it(llama, tmp_path, changes, starts):
    original, values, tensors = llama
    values = values | {"tokenizer.ggml.bos_token_id": 0} | changes
    folder = folder_of(tmp_path, values, tensors)
    chat = Conversation([{"role": "user", "content": "Hi"}])
    plain = Tokenizer(original).encode_chat(chat)
    assert Tokenizer(folder).encode_chat(chat) == [0] * starts + plain
