"""`paddock doctor` on tiny shapes. As a program, it takes the command's flags."""

import sys

from paddock.cli import main
from paddock.doctor import examination
from paddock.doctor.random_models import LLAMA_3_8B, QWEN3_30B_A3B

SMALL = {"num_hidden_layers": 4, "vocab_size": 512, "hidden_size": 64, "intermediate_size": 128}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
SMALL |= {"max_position_embeddings": 32}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
TINY = examination.Workload(
    models={"dense": LLAMA_3_8B | SMALL, "experts": QWEN3_30B_A3B | SMALL | EXPERTS},
    product_shapes=LLAMA_3_8B | SMALL,
    least_bytes=64 << 20,
    times_l3=0,
    seconds=0.02,
)

if __name__ == "__main__":
    examination.REAL_SHAPES = TINY
    sys.argv.insert(1, "doctor")
    main()
