"""What an adapter's folder says about its prompts, where that differs from its base's."""

from typing import NamedTuple

from paddock.contract.errors import PaddockError
from paddock.models.adapters.adapter import Adapter
from paddock.models.files.schema import Schema
from paddock.models.files.small_files import read_json
from paddock.text.chats.template import find_templates
from paddock.text.tokenizer import Tokenizer
from paddock.text.tokenizer_files import read_named_tokens


class Texts(NamedTuple):
    templates: tuple[tuple[str, str], ...]
    ends: tuple[int, ...]


class _Added(Schema):
    id: int
    content: str


class _TokenizerFile(Schema):
    added_tokens: tuple[_Added, ...] = ()


def texts_of(adapter: Adapter, base: Tokenizer, is_template_given: bool) -> Texts | None:
    """Training for chat gives a base model a template, and an end for its turns."""
    folder = adapter.folder
    config = read_json(folder / "tokenizer_config.json", optional=True)
    templates = {} if is_template_given else find_templates(folder, config)
    end = read_named_tokens(folder, config).get("eos_token", "")
    for token in _TokenizerFile.read(folder / "tokenizer.json", optional=True).added_tokens:
        is_used = token.content == end or any(token.content in one for one in templates.values())
        if is_used and base.id_of(token.content) != token.id:
            raise PaddockError(
                f"the adapter in {folder} has the token {token.content[:100]!r}, which its base "
                "lacks; that is not supported, so merge it into its base"
            )
    end_token = base.id_of(end)
    ends = () if end_token is None or end_token in base.end_tokens else (end_token,)
    is_new = templates.get("default", base.chat_template) != base.chat_template
    return Texts(tuple(templates.items()), ends) if is_new or ends else None
