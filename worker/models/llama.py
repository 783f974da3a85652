"""Llama: pre-norm layers of grouped-query attention and a gated feed-forward network."""

from collections.abc import Callable
from typing import Generic

from paddock.checkpoint import Checkpoint
from paddock.checkpoint.tensors import StoredTensor
from paddock.worker.models.rope import rope_table
from paddock.worker.ops.interface import Ops, Rows


class LlamaLayer(Generic[Rows]):
    def __init__(
        self, checkpoint: Checkpoint, index: int, ops: Ops[Rows], rotary: Callable[[Rows], Rows]
    ) -> None:
        config = checkpoint.config
        hidden, inner = config.hidden_size, config.intermediate_size
        query_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size

        def weight(name: str, *shape: int) -> StoredTensor:
            return checkpoint.tensors.find(f"model.layers.{index}.{name}.weight", *shape)

        self.attention_norm = ops.rms_norm(weight("input_layernorm", hidden), config.norm_epsilon)
        self.qkv = ops.linear(
            weight("self_attn.q_proj", query_width, hidden),
            weight("self_attn.k_proj", kv_width, hidden),
            weight("self_attn.v_proj", kv_width, hidden),
        )
        self.rotary = rotary
        self.attention = ops.attention(config.kv_heads, config.head_size, config.head_size**-0.5)
        self.out = ops.linear(weight("self_attn.o_proj", hidden, query_width))
        self.mlp_norm = ops.rms_norm(
            weight("post_attention_layernorm", hidden), config.norm_epsilon
        )
        self.gate_up = ops.gated_linear(
            weight("mlp.gate_proj", inner, hidden), weight("mlp.up_proj", inner, hidden)
        )
        self.down = ops.linear(weight("mlp.down_proj", hidden, inner))

    def attend(self, hidden: Rows) -> Rows:
        return self.attention(self.rotary(self.qkv(self.attention_norm(hidden))))

    def finish(self, hidden: Rows, attended: Rows) -> Rows:
        hidden = self.out(attended, residual=hidden)
        return self.down(self.gate_up(self.mlp_norm(hidden)), residual=hidden)


class Llama(Generic[Rows]):
    def __init__(self, checkpoint: Checkpoint, ops: Ops[Rows], max_positions: int) -> None:
        config, find = checkpoint.config, checkpoint.tensors.find
        table_shape = config.vocab_size, config.hidden_size
        rotary = ops.rotary(
            rope_table(config.rope, config.head_size, max_positions), config.heads + config.kv_heads
        )
        # A tensor is mapped while it is packed, so the largest go first.
        self.embedding = ops.vocabulary(find("model.embed_tokens.weight", *table_shape))
        self.output = (
            self.embedding
            if config.tied_embeddings
            else ops.vocabulary(find("lm_head.weight", *table_shape))
        )
        self.layers = [LlamaLayer(checkpoint, index, ops, rotary) for index in range(config.layers)]
        self.norm = ops.rms_norm(find("model.norm.weight", config.hidden_size), config.norm_epsilon)

    def body(self) -> tuple[Rows, ...]:
        hidden = self.embedding.embed()
        for layer in self.layers[:-1]:
            hidden = layer.finish(hidden, layer.attend(hidden))
        return hidden, self.layers[-1].attend(hidden)

    def head(self, *rows: Rows) -> Rows:
        return self.output(self.norm(self.layers[-1].finish(*rows)))
