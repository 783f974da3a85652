"""Opens a GGUF model, and gives it in memory the small files that any other checkpoint has."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from paddock.contract.errors import PaddockError
from paddock.models.config import parse_config
from paddock.models.files.content import Content
from paddock.models.files.gguf import settings
from paddock.models.files.gguf.header import read_header
from paddock.models.files.gguf.layout import arrange
from paddock.models.files.gguf.names import all_parts
from paddock.models.files.gguf.tokenizer import StoredTokenizer
from paddock.models.files.held import HeldFile, HeldPath
from paddock.models.files.schema import blaming
from paddock.models.files.source import ModelSource
from paddock.models.files.tensors import TensorIndex
from paddock.models.model import Model


def open_gguf(path: Path, outlines: Mapping[Path, HeldFile]) -> ModelSource:
    """`path` is any of its parts."""
    try:
        parts = [path.with_name(name) for name in all_parts(path.name)]
        files = [outlines.get(part) or HeldFile(part, os.open(part, os.O_RDONLY)) for part in parts]
    except OSError as error:
        raise PaddockError(f"cannot read {error.filename}: {error.strerror}") from None
    header = read_header(files)
    # The digest is of the header itself: what we make of that depends on libraries' versions.
    content = Content(files, header.tensors)
    stored = settings.make_config(header)
    config = parse_config(stored, header.file, is_gguf=True)
    with blaming(header.file):
        tensors = arrange(header, Model(config, TensorIndex({}), ""))
    small = {"config.json": json.dumps(stored).encode()}
    tokenizer = StoredTokenizer(header)
    small["tokenizer.json"] = tokenizer.build().to_str().encode()
    ends = {"eos_token_id": tokenizer.end_tokens()}
    for name, value in {
        "tokenizer_config.json": tokenizer.settings(),
        "generation_config.json": settings.make_sampling(header) | ends,
        **settings.make_pooling(header),
    }.items():
        small[name] = json.dumps(value).encode()
    return ModelSource(config, HeldPath(parts[0], small, is_derived=True), tensors, content)
