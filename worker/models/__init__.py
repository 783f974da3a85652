"""Model families, each written once over the operations in `ops`."""

from typing import Any

from paddock.worker.models.bloom import Bloom
from paddock.worker.models.decoder import Decoder
from paddock.worker.models.gemma3 import Gemma3
from paddock.worker.models.gemma4 import Gemma4
from paddock.worker.models.gpt_oss import GptOss
from paddock.worker.models.llama import Llama
from paddock.worker.models.qwen3_5 import Qwen35

# By ModelConfig.family.
FAMILIES: dict[str, type[Decoder[Any]]] = {
    "llama": Llama,
    "bloom": Bloom,
    "qwen3_5": Qwen35,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gpt_oss": GptOss,
}
