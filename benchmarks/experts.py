"""A mixture of experts' decode speed, as a share of memory bandwidth on its active weights."""

import argparse
import statistics

from peer_files import models_folder
from random_checkpoints import write_safetensors
from steps import bytes_a_token, make_engine, time_against_bandwidth

from limits import probing
from paddock.doctor.random_models import QWEN3_30B_A3B

# Four of Qwen3-30B-A3B's 48 layers, and a fifth of its vocabulary.
CONFIG = QWEN3_30B_A3B | {"num_hidden_layers": 4, "vocab_size": 30_000}
CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", default=["f16", "int8", "int4"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    folder = models_folder("random-experts")
    if not (folder / "config.json").exists():
        write_safetensors(folder, CONFIG)

    print("| weights | active, MB | 1 token, ms | of the bandwidth, GB/s |\n" + "| --- " * 4 + "|")
    with probing() as probe:
        for weights in arguments.weights:
            engine, read = make_engine(folder, weights, 1024), bytes_a_token(folder, weights)
            # Sampled, since a greedy random model repeats a token, and with it its experts.
            rounds = [
                time_against_bandwidth(engine, probe, read, CONTEXT, temperature=1)
                for _ in range(arguments.rounds)
            ]
            row = "| {} | {:.0f} | {:.1f} | {:.0%} of {:.0f} |"
            medians = map(statistics.median, zip(*rounds, strict=True))
            print(row.format(weights, read / 1e6, *medians), flush=True)
            del engine


if __name__ == "__main__":
    main()
