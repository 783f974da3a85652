"""Writes, once, the small files that make a GGUF model look like any other checkpoint."""

import atexit
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from paddock.checkpoint import Checkpoint
from paddock.checkpoint.config import read_config
from paddock.checkpoint.gguf import index
from paddock.checkpoint.gguf.names import all_parts
from paddock.errors import PaddockError


def folder_for(file: Path) -> Path:
    """It lies in the hub client's cache, and holds no weights: those are read from `file`."""
    from huggingface_hub import constants

    parts = [file.absolute().with_name(name) for name in all_parts(file.name)]
    try:
        seen = [index.VERSION, *([str(part), index.fingerprint(part)] for part in parts)]
    except OSError as error:
        raise PaddockError(f"cannot read {error.filename}: {error.strerror}") from None
    name = f"{parts[0].name[:100]}-{hashlib.sha256(json.dumps(seen).encode()).hexdigest()[:16]}"
    kept = Path(constants.HF_ASSETS_CACHE).absolute() / "paddock" / name
    try:
        return _make(kept, parts)
    except OSError:  # a container may have the cache read-only, or no home at all
        pass
    try:
        scratch = tempfile.mkdtemp(prefix="paddock-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return _make(Path(scratch, name), parts)
    except OSError as error:
        raise PaddockError(
            f"a GGUF model needs a little room in {kept.parent} or in TMPDIR: {error.strerror}"
        ) from None


def _make(folder: Path, parts: list[Path]) -> Path:
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Others see the folder whole or not at all.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        try:
            _write(draft, parts)
        except PaddockError as error:  # the user has never seen the files that it may name
            message = str(error).replace(f"{draft}/config.json", str(parts[0]))
            raise PaddockError(message.replace(str(draft), str(parts[0]))) from None
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # else another process was faster
                raise
    return folder


def _write(folder: Path, parts: list[Path]) -> None:
    # Only now: these import numpy and the gguf package.
    from paddock.checkpoint.gguf import settings
    from paddock.checkpoint.gguf.header import read_header
    from paddock.checkpoint.gguf.layout import arrange
    from paddock.checkpoint.gguf.tokenizer import StoredTokenizer

    def write(name: str, content: object) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))

    header = read_header(parts)
    write("config.json", settings.make_config(header))
    write(index.GGUF_INDEX_FILE, index.describe_index(arrange(header, read_config(folder))))
    Checkpoint.open(folder)
    tokenizer = StoredTokenizer(header)
    (folder / "tokenizer.json").write_bytes(tokenizer.build().to_str().encode())
    write("tokenizer_config.json", tokenizer.settings())
    ends = {"eos_token_id": tokenizer.end_tokens()}
    write("generation_config.json", settings.make_sampling(header) | ends)
    for name, content in settings.make_pooling(header).items():
        write(name, content)
