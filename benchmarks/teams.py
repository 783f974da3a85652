"""A team for each core against one team of all, in paired turns of whole engine steps."""

import argparse
import statistics

from steps import CPUS, make_engine, time_prefill, time_step

from paddock.models.files.hub.locate import locate

# Sequences, and the tokens of each one's prompt.
WORKLOADS = (1, 256), (16, 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    print("| weights | prefill | one stream | 16 streams |\n" + "| --- " * 4 + "|")
    for weights in given.weights:
        pair = [make_engine(locate(given.model), weights, 1024, teams=n) for n in (1, len(CPUS))]
        prefill, decode = list[float](), {sequences: list[float]() for sequences, _ in WORKLOADS}
        for turn in range(given.rounds):
            order = -1 if turn % 2 else 1
            for sequences, tokens in WORKLOADS:
                one, many = [time_prefill(e, sequences, tokens) for e in pair[::order]][::order]
                prefill.append(one / many)
                for _ in range(4):
                    # The first of each three wakes its threads.
                    times = [sum([time_step(e) for _ in range(3)][1:]) for e in pair[::order]]
                    decode[sequences].append(times[::order][0] / times[::order][1])
                for engine in pair:
                    engine.forget(0)
        medians = map(statistics.median, [prefill, *decode.values()])
        print(f"| {weights} |", *(f"{ratio:.0%} |" for ratio in medians), flush=True)


if __name__ == "__main__":
    main()
