"""What a folder or a GGUF file holds, read once and in the same terms."""

from collections.abc import Mapping
from dataclasses import dataclass

from paddock.models.families.base.decoder import Decoder
from paddock.models.files.content import Content
from paddock.models.files.held import HeldPath
from paddock.models.files.quantized.scheme import Quantization
from paddock.models.files.stored import StoredTensor


@dataclass(frozen=True)
class ModelSource:
    config: Decoder
    folder: HeldPath
    tensors: Mapping[str, StoredTensor]  # by their names in transformers
    content: Content
    quantization: Quantization | None = None  # if several tensors make one matrix
