"""Tools, schemas and a thinking model, for the tests of structured answers."""

import json

import tokenizers
from tiny_models import VOCAB_SIZE, copy_model

THINK_END = VOCAB_SIZE - 2
# Every value is bounded, so that even a model with random weights gets to the end.
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 8},
        "unit": {"enum": ["C", "F", 'é"\\']},
        "days": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 9},
            "maxItems": 3,
        },
        "exact": {"type": "boolean"},
    },
    "required": ["city", "unit", "days"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Gives the forecast.", "parameters": SCHEMA}
CLOCK = {"name": "clock"}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def save_thinking_model(tiny_model, folder):
    """Its template opens a thought if asked. A bias on THINK_END makes it stop thinking soon."""
    copy_model(tiny_model, folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<think>", "</think>", "<tool_call>"])
    assert tokenizer.token_to_id("</think>") == THINK_END
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] += "{% if enable_thinking %}<think>\n{% endif %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
