"""Opens a GGUF model, and gives it in memory the small files that any other checkpoint has."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from paddock.contract.errors import PaddockError
from paddock.models.config import parse_config
from paddock.models.families.base.decoder import Decoder
from paddock.models.files.content import Content
from paddock.models.files.gguf import projector, settings
from paddock.models.files.gguf.header import Header, read_header
from paddock.models.files.gguf.layout import arrange
from paddock.models.files.gguf.names import all_parts, projectors_for
from paddock.models.files.gguf.tokenizer import StoredTokenizer
from paddock.models.files.held import HeldFile, HeldPath
from paddock.models.files.schema import blaming
from paddock.models.files.source import ModelSource
from paddock.models.files.tensors import TensorIndex
from paddock.models.model import Model


def open_gguf(path: Path, outlines: Mapping[Path, HeldFile], sees: bool) -> ModelSource:
    """`path` is any of its parts."""
    parts = [path.with_name(name) for name in all_parts(path.name)]
    header = read_header(files := [_hold(part, outlines) for part in parts])
    stored, listed, small = settings.make_config(header), header.tensors, {}
    config = parse_config(stored, header.file, is_gguf=True)
    if tower := _find_projector(path, outlines, header, config) if sees else None:
        added = projector.make_settings(tower, type(config))
        config = parse_config(stored := stored | added, tower.file, is_gguf=True)
        files, listed = [*files, tower.file], listed | tower.tensors
        small["preprocessor_config.json"] = json.dumps(added).encode()
    # The digest is of the header itself: what we make of that depends on libraries' versions.
    content, model = Content(files, listed), Model(config, TensorIndex({}), "")
    with blaming(header.file):
        tensors = arrange(header, model) | (projector.arrange(tower, model) if tower else {})
    small["config.json"] = json.dumps(stored).encode()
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


def _hold(path: Path, outlines: Mapping[Path, HeldFile]) -> HeldFile:
    try:
        return outlines.get(path) or HeldFile(path, os.open(path, os.O_RDONLY))
    except OSError as error:
        raise PaddockError(f"cannot read {path}: {error.strerror}") from None


def _find_projector(
    path: Path, outlines: Mapping[Path, HeldFile], header: Header, config: Decoder
) -> Header | None:
    if config.projector is None:
        return None
    near = {*outlines, *(file for folder in path.parents[:2] for file in folder.glob("*mmproj*"))}
    names = projectors_for(str(path), map(str, near))
    headers = (read_header([_hold(Path(name), outlines)]) for name in names)
    return next((one for one in headers if projector.fits(one, header, config)), None)
