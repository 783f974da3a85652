"""Opens a folder as transformers saves it: small JSON files, and weights in safetensors files."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from paddock.contract.errors import PaddockError, one_line
from paddock.models.files.content import Content
from paddock.models.files.gguf.names import all_parts
from paddock.models.files.held import AnyPath, HeldFile, HeldPath
from paddock.models.files.quantized.scheme import QUANTIZATION_FILE, read_quantization
from paddock.models.files.small_files import read_json, read_json_value, refuse_lfs_pointer
from paddock.models.files.source import ModelSource
from paddock.models.files.stored import StoredTensor
from paddock.models.model import Model
from paddock.models.pooling import INPUTS_FILE, MODULES_FILE, PROMPTS_FILE, module_files

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TIKTOKEN_FILE = "tiktoken.model"
CONFIG_FILES = "config.json", QUANTIZATION_FILE
# With the settings of each module in MODULES_FILE, these are all the small files that we read.
SMALL_FILES = (
    *CONFIG_FILES,
    "generation_config.json",
    "tokenizer.json",
    TIKTOKEN_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    INDEX_FILE,
    MODULES_FILE,
    PROMPTS_FILE,
    INPUTS_FILE,
)
ADAPTER_FILES = ADAPTER_CONFIG, ADAPTER_WEIGHTS, *SMALL_FILES


def weight_files(folder: AnyPath) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise PaddockError(f"{folder / INDEX_FILE} has no weight_map")
    names = sorted({str(name) for name in shards.values()})
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise PaddockError(f"{folder / INDEX_FILE} names a file outside its folder: {name!r}")
    return names


def has_weights(path: Path) -> bool:
    if path.is_dir():
        return all((path / name).exists() for name in weight_files(path))
    return all(path.with_name(name).exists() for name in all_parts(path.name))


def is_adapter(path: Path) -> bool:
    """Trainers may leave a config.json beside an adapter, or an adapter beside a merged model."""
    has_model = (path / SINGLE_FILE).exists() or (path / INDEX_FILE).exists()
    return (path / ADAPTER_CONFIG).exists() and not has_model


def hold_directory(path: Path) -> HeldFile:
    """All is opened from one directory, even if a link to it is repointed meanwhile."""
    try:
        return HeldFile(path, os.open(path, os.O_PATH | os.O_DIRECTORY))
    except OSError as error:
        raise PaddockError(f"cannot read {path}: {error.strerror}") from None


def open_folder(path: Path, outlines: Mapping[Path, HeldFile], sees: bool) -> ModelSource:
    folder = copy_small_files(directory := hold_directory(path))
    config = Model.from_config(
        folder, sees
    ).config  # what cannot run is named before what is missing
    single = hold_file(directory, SINGLE_FILE)
    files = (
        [single]
        if single
        else [
            outlines.get(path / one) or _hold_shard(directory, one) for one in weight_files(folder)
        ]
    )
    tensors = {name: tensor for file in files for name, tensor in read_header(file).items()}
    settings = {name: _meaning(folder / name) for name in folder.contents.keys() - {INDEX_FILE}}
    if (folder / TIKTOKEN_FILE).exists() and not (folder / "tokenizer.json").exists():
        from paddock.models.files.tiktoken import make_tokenizer  # which imports tokenizers

        made = {"tokenizer.json": make_tokenizer(folder / TIKTOKEN_FILE)}
        folder = replace(folder, contents={**folder.contents, **made})
    scheme = read_quantization(folder)
    return ModelSource(config, folder, tensors, Content(files, tensors, settings), scheme)


def _meaning(path: HeldPath) -> bytes:
    """An editor's spaces and order of keys change no answer. Nobody edits a vocabulary."""
    if path.name.endswith(".json") and path.name != "tokenizer.json":
        with contextlib.suppress(PaddockError):
            return json.dumps(read_json_value(path), sort_keys=True).encode()
    return path.read_bytes()


def copy_small_files(directory: HeldFile, *more: str) -> HeldPath:
    contents: dict[str, bytes] = {}
    folder = HeldPath(directory.path, contents)

    def copy(name: str) -> None:
        if file := hold_file(directory, name):
            try:
                contents[name] = file.open("rb").read()
            except OSError as error:
                raise file.unreadable(error) from None

    for name in (*SMALL_FILES, *more):
        copy(name)
    for name in module_files(folder):
        copy(name)
    return folder


def hold_file(directory: HeldFile, name: str) -> HeldFile | None:
    path = directory.path / name
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return HeldFile(path, os.open(name, os.O_RDONLY, dir_fd=directory.descriptor))
    except (OSError, ValueError) as error:
        raise PaddockError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return None


def _hold_shard(directory: HeldFile, name: str) -> HeldFile:
    if file := hold_file(directory, name):
        return file
    raise PaddockError(f"{directory} has no {name}; Paddock reads weights from safetensors files")


def read_header(file: HeldFile) -> dict[str, StoredTensor]:
    try:
        # The library vouches for the header, but it tells no offsets and gives numpy no bf16.
        header_length = int.from_bytes(file.read(0, 8), "little")
        with safe_open(file.alias, "numpy"):
            header = json.loads(file.read(8, header_length))
    except OSError as error:
        raise file.unreadable(error) from None
    except (SafetensorError, ValueError) as error:
        refuse_lfs_pointer(file)
        raise PaddockError(
            f"{file} is truncated or corrupt; download it again ({one_line(error)})"
        ) from None
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            file=file,
            offset=8 + header_length + entry["data_offsets"][0],
            length=entry["data_offsets"][1] - entry["data_offsets"][0],
            format=entry["dtype"].lower(),
            shape=tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }
