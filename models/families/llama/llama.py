"""Llama, which is what the others depart from."""

from typing import ClassVar

from paddock.models.families.base.decoder import Decoder
from paddock.models.families.base.gguf_names import GgufNames
from paddock.models.files.schema import Count


class Llama(Decoder):
    # Mistral is filed there too.
    gguf: ClassVar[GgufNames | None] = GgufNames("llama", interleaves_heads=True)

    max_position_embeddings: Count = 2048
    mlp_bias: bool = False
