"""Reads what a GGUF file says about itself. No count in it is trusted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, ReaderField

from paddock.contract.errors import PaddockError, one_line
from paddock.models.files.held import HeldFile
from paddock.models.files.small_files import refuse_lfs_pointer
from paddock.models.files.stored import FLOAT_FORMATS, GGUF, StoredTensor

# Real files are far below all three: the largest vocabularies have a million tokens and merges.
_MAX_HEADER_BYTES = 256 << 20
_MAX_ITEMS = 1 << 22
_MAX_ENTRIES = 1 << 15


@dataclass(frozen=True)
class Header:
    file: HeldFile
    values: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def error(self, complaint: str) -> PaddockError:
        return PaddockError(f"{self.file}: {complaint}")


def read_header(parts: list[HeldFile]) -> Header:
    """A split model has its settings in the first of its parts, and tensors in any."""
    first, *others = headers = list(map(read_part, parts))
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if (count := first.values.get("split.count") or 1) != len(parts):
        raise first.error(f"it is one of {count} parts, but its name is not like theirs")
    if others and first.values.get("split.tensors.count") != len(tensors):
        raise first.error("its parts do not belong together; download them again")
    return Header(first.file, first.values, tensors)


class _Reader(GGUFReader):
    """The package's reader, kept within the file, and with each array read in one go.

    By itself it makes several numpy arrays of each token, which takes seconds, and follows a
    damaged length for as long as memory lasts.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("it ends early")
        return super()._get(int(offset), dtype, count, override_order)

    def _get_str(self, offset: int) -> Any:
        length, text = super()._get_str(offset)
        if offset + len(text) > _MAX_HEADER_BYTES:
            raise ValueError("a text is too long")
        return length, text

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is for big-endian machines")
        return super()._build_fields(offs, _at_most(count, _MAX_ENTRIES))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(count, _MAX_ENTRIES))

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        length, _ = self._get_str(orig_offs)
        _at_most(self._get(orig_offs + 8 + int(length[0]), np.uint32)[0], 4)  # its dimensions
        return super()._get_tensor_info_field(orig_offs)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = _at_most(self._get(orig_offs + 4, np.uint64)[0], _MAX_ITEMS), orig_offs + 12
        if kind != GGUFValueType.STRING:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            return 12 + numbers.nbytes, [numbers.tolist()], [0], [GGUFValueType.ARRAY, kind]
        data, texts = self.data[:_MAX_HEADER_BYTES].data, []
        for _ in range(count):
            end = start + 8 + int.from_bytes(data[start : start + 8], "little")
            if end > len(data):
                raise ValueError("it ends early")
            texts.append(str(data[start + 8 : end], "utf-8", "replace"))
            start = end
        return start - orig_offs, [texts], [0], [GGUFValueType.ARRAY, kind]


def _at_most(count: Any, limit: int) -> int:
    if count > limit:
        raise ValueError(f"it counts {count} of something that has at most {limit}")
    return int(count)


def _value(field: ReaderField) -> Any:
    if field.types[0] == GGUFValueType.ARRAY:
        return field.parts[-1]
    if field.types[0] == GGUFValueType.STRING:
        return field.parts[-1].tobytes().decode(errors="replace")
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(field.parts[-1][0]))  # 0.6, as its makers wrote it, and not 0.60000002
    return field.contents()


def read_part(file: HeldFile) -> Header:
    try:
        if not b"GGUF".startswith(file.read(0, 4)):
            refuse_lfs_pointer(file)
            raise PaddockError(
                f"{file} is a file, but not a GGUF file; name that, or the folder with "
                "config.json and the weights"
            )
        with np.errstate(all="raise"):
            reader = _Reader(file.alias)
        tensors, end = {}, int(reader.data_offset)
        for one in sorted(reader.tensors, key=lambda one: one.data_offset):
            name, shape = one.tensor_type.name.lower(), tuple(map(int, reversed(one.shape)))
            if not one.n_bytes or not shape or shape[-1] % GGML_QUANT_SIZES[one.tensor_type][0]:
                raise ValueError(f"{one.name!r} has the shape {list(shape)}")
            # Tensors lie end to end, so a gap means a damaged place, type or shape.
            if not 0 <= one.data_offset - end < reader.alignment:
                raise ValueError(f"{one.name!r} is not where the tensor before it ends")
            form = name if name in FLOAT_FORMATS else GGUF + name
            tensors[one.name] = StoredTensor(file, int(one.data_offset), one.n_bytes, form, shape)
            end = int(one.data_offset) + one.n_bytes
    except OSError as error:
        raise file.unreadable(error) from None
    except (ValueError, LookupError, ArithmeticError) as error:
        if "GGMLQuantizationType" in str(error):
            raise PaddockError(
                f"{file} has a type of tensor that is not supported, or is corrupt ({error})"
            ) from None
        raise PaddockError(
            f"{file} is truncated or corrupt; download it again ({one_line(error)})"
        ) from None
    return Header(file, {key: _value(field) for key, field in reader.fields.items()}, tensors)
