"""Runs Paddock and its peers in turn, several times, and draws the README's chart."""

import argparse
import secrets
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from contenders import contender

from paddock.bench.workloads import WORKLOADS, Lengths

NAMES = {
    "paddock": "Paddock",
    "vllm": "vLLM",
    "openvino": "OpenVINO GenAI",
    "llama.cpp": "llama.cpp",
}
COLOURS = {"paddock": "#1b7f3b", "vllm": "#4e79a7", "openvino": "#a0aec0", "llama.cpp": "#e0a458"}
VOCAB_SIZE = 32000
WARM_UP = replace(WORKLOADS["chat"], requests=4, output_tokens=Lengths(8, 8))

# Output tokens a second in each round, by weights, workload and contender.
Results = dict[tuple[str, str, str], list[float]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--peers", nargs="*", choices=list(NAMES)[1:], default=list(NAMES)[1:])
    parser.add_argument("--weights", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--workloads", nargs="+", default=["single", "chat", "prefix"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to draw it; needs matplotlib")
    return parser.parse_args()


def race(arguments: argparse.Namespace) -> Results:
    results: Results = defaultdict(list)
    for _, weights in product(range(arguments.rounds), arguments.weights):
        # Fresh prompts for each round, and the same for every contender in it.
        seeds = {workload: secrets.randbits(32) for workload in arguments.workloads}
        for name in ["paddock", *arguments.peers]:
            if name == "vllm" and weights != "bf16":
                continue
            with contender(name, arguments.model, weights) as measure:
                measure(WARM_UP.tasks(VOCAB_SIZE, 0), 4)
                for workload, seed in seeds.items():
                    shape = WORKLOADS[workload]
                    speed = measure(shape.tasks(VOCAB_SIZE, seed), shape.concurrency)
                    results[weights, workload, name].append(speed)
                    print(f"{weights} {workload} {name}: {speed:.1f}", file=sys.stderr, flush=True)
    return results


def print_table(results: Results) -> None:
    names = list(dict.fromkeys(name for _, _, name in results))
    print(
        "| weights | workload |", *(f"{NAMES[name]} |" for name in names), "times the best peer |"
    )
    print("| --- " * (len(names) + 3) + "|")
    for row in dict.fromkeys(key[:2] for key in results):
        speeds = {n: statistics.median(results[*row, n]) for n in names if (*row, n) in results}
        peers = [speed for name, speed in speeds.items() if name != "paddock"]
        cells = [f"{speeds[name]:.1f}" if name in speeds else "" for name in names]
        ratio = f"{speeds['paddock'] / max(peers):.2f}" if peers else ""
        print("|", " | ".join([*row, *cells, ratio]), "|")


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    classes, workloads, names = (list(dict.fromkeys(key[i] for key in results)) for i in range(3))
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    legend: dict[str, Any] = {}
    for index, workload in enumerate(workloads):
        axes = figure.add_subplot(1, len(workloads), index + 1, title=workload)
        for place, weights in enumerate(classes):
            present = [name for name in names if (weights, workload, name) in results]
            for rank, name in enumerate(present):
                speed = statistics.median(results[weights, workload, name])
                x = place + (rank - (len(present) - 1) / 2) * 0.22
                legend[name] = bars = axes.bar(
                    x, speed, 0.2, color=COLOURS[name], label=NAMES[name]
                )
                axes.bar_label(bars, fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(classes)), classes)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("output tokens a second", fontsize=10)
    figure.legend(handles=list(legend.values()), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    arguments = parse_arguments()
    results = race(arguments)
    print_table(results)
    if arguments.chart:
        draw(results, arguments.chart)
