"""Model families, each written once over the operations in `ops`."""

from paddock.worker.models.llama import Llama

FAMILIES = {"LlamaForCausalLM": Llama}
