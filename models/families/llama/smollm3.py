"""SmolLM3: Llama, with no rope in every fourth layer."""

from paddock.models.families.base.decoder import SLIDING, Decoder, Heads
from paddock.models.families.base.gguf_names import GgufNames
from paddock.models.families.base.rope_settings import Theta
from paddock.models.files.schema import Count
from paddock.models.graph.graph import Node


class SomeRopes(Decoder):
    no_rope_layers: list[int] | None = None  # despite its name, 1 means a rope
    no_rope_layer_interval: Count = 4

    def has_rope(self, index: int) -> bool:
        if self.no_rope_layers:
            return bool(self.listed("no_rope_layers", index, (0, 1)))
        return (index + 1) % self.no_rope_layer_interval > 0

    def turn(self, index: int, rows: Node, heads: int, size: int) -> Node:
        return super().turn(index, rows, heads, size) if self.has_rope(index) else rows


class SmolLM3(SomeRopes):
    gguf = GgufNames(
        "smollm3", {"attention.rope_pattern": "no_rope_layers"}, interleaves_heads=True
    )

    num_key_value_heads: Heads | None = 4
    max_position_embeddings: Count = 32768
    rope_theta: Theta = 2e6
    tie_word_embeddings: bool | None = True
    mlp_bias: bool = False
    use_sliding_window: bool = False

    def slides(self, index: int) -> bool:
        has_window = self.use_sliding_window and self.sliding_window is not None
        return self.is_of_type(index, SLIDING, has_window and not self.has_rope(index))
