"""Paddock and its peers take turns at the named workloads, each with weights in its own format."""

import argparse
import contextlib
import json
import secrets
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from contenders import PADDOCK, gguf_peer, paddock, serving_all, vllm
from peer_files import PEERS, gguf_of, openvino_of
from results import Cell, print_tables, record
from turns import Client, take_turns, whole_speed

from paddock.bench.workloads import WORKLOADS, Lengths, Task
from paddock.models.files.hub.locate import locate

GGUF = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
OPENVINO = {"bf16": "fp16", "int8": "int8", "int4": "int4"}
VOCAB_SIZE, CONTEXT, SLOTS = 32000, 1024, 16
WARM_UP = replace(WORKLOADS["chat"], requests=4, output_tokens=Lengths(8, 8))

# Runs tasks at a concurrency, and returns output tokens a second.
Measure = Callable[[list[Task], int], float]


@contextlib.contextmanager
def contender(name: str, model: str, weights: str) -> Iterator[Measure]:
    if name == "OpenVINO":
        with _openvino(openvino_of(model, OPENVINO[weights])) as measure:
            yield measure
        return
    if name == PADDOCK:
        launch = paddock(model, CONTEXT, "--weights", weights)
    elif name == "vLLM":
        launch = vllm(locate(model))
    else:
        launch = gguf_peer(name, gguf_of(model, GGUF[weights]), CONTEXT, SLOTS)
    with serving_all([launch]):
        yield lambda tasks, at_once: whole_speed(Client(launch.port, {}).run(tasks, at_once))


@contextlib.contextmanager
def _openvino(folder: Path) -> Iterator[Measure]:
    command = [PEERS / "venv/bin/python", Path(__file__).with_name("openvino_driver.py"), folder]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as driver:

        def measure(tasks: list[Task], at_once: int) -> float:
            assert driver.stdin and driver.stdout
            print(json.dumps([tasks, at_once]), file=driver.stdin, flush=True)
            return float(driver.stdout.readline())

        yield measure


def _run(at_once: int, measure: Measure, tasks: list[Task]) -> float:
    return measure(tasks, at_once)


def race(arguments: argparse.Namespace, weights: str) -> Iterator[Cell]:
    names = [PADDOCK, *(one for one in arguments.peers if one != "vLLM" or weights == "bf16")]
    with contextlib.ExitStack() as stack:
        measures = {
            name: stack.enter_context(contender(name, arguments.model, weights)) for name in names
        }
        for measure in measures.values():
            measure(WARM_UP.tasks(VOCAB_SIZE, 0), 4)
        for name in arguments.workloads:
            shape = WORKLOADS[name]
            if arguments.short:
                shape = replace(shape, requests=shape.concurrency)
            rounds = [
                shape.tasks(VOCAB_SIZE, secrets.randbits(32)) for _ in range(arguments.rounds)
            ]
            speeds = take_turns(measures, rounds, partial(_run, shape.concurrency))
            label = f"{name}, short" if arguments.short else name
            yield Cell(arguments.model.rpartition("/")[2], weights, label, speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers = ["OpenVINO", "llama.cpp", "vLLM"]
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers[:1])
    parser.add_argument("--weights", nargs="+", choices=list(GGUF), default=["bf16", "int8"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "chat"])
    parser.add_argument("--short", action="store_true", help="only as many requests as run at once")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="a JSON file to add to, for results.py")
    arguments = parser.parse_args()
    cells = (cell for weights in arguments.weights for cell in race(arguments, weights))
    print_tables([record(cell, arguments.results) for cell in cells])


if __name__ == "__main__":
    main()
