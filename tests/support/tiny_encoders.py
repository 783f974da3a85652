"""Small random models that embed and rerank, with the files that sentence-transformers writes."""

import json

import tokenizers
from tiny_families import random_model
from tiny_models import save_byte_level_tokenizer

YES, NO = 418, 419
QUERY_PROMPT = "Instruct: find the answer\nQuery:"


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def modules(*names):
    listed = [{"path": f"{at}_{name}" * bool(at), "type": name} for at, name in enumerate(names)]
    return {
        "modules.json": [
            {
                "idx": at,
                "name": str(at),
                **one,
                "type": f"sentence_transformers.models.{one['type']}",
            }
            for at, one in enumerate(listed)
        ]
    }


def save_embedder(folder):
    """Like Qwen3-Embedding: no output layer, and the last token is one that the tokenizer adds."""
    random_model("qwen3", tie_word_embeddings=False).model.save_pretrained(folder)
    save_byte_level_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    pooling = {"word_embedding_dimension": 72, "pooling_mode_mean_tokens": False}
    files = {
        "1_Pooling/config.json": pooling | {"pooling_mode_lasttoken": True},
        "config_sentence_transformers.json": {"prompts": {"query": QUERY_PROMPT, "document": ""}},
    }
    return write_files(folder, files | modules("Transformer", "Pooling", "Normalize"))


def save_reranker(folder):
    """Like Qwen3-Reranker's first release: a language model, and nothing that says so."""
    random_model("qwen3").save_pretrained(folder)
    save_byte_level_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(word, single_word=True) for word in ("yes", "no")])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
