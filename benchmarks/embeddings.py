"""Paddock embeds texts of mixed length over HTTP, beside two libraries that run in-process."""

import argparse
import base64
import contextlib
import json
import random
import re
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from contenders import PADDOCK, free_port, paddock_command, serving
from numpy.typing import NDArray
from peer_files import PEERS
from turns import take_turns

# Seconds, and the vectors.
Embed = Callable[[list[list[str]]], tuple[float, NDArray[np.float32]]]
PEER_NAMES = "sentence-transformers", "onnxruntime"
CALLS, TEXTS_A_CALL = 8, 32


def mixed_texts(words: list[str], chance: random.Random) -> list[list[str]]:
    """From queries of a few words to passages of 150."""
    lengths = [round(4 * 37.5 ** chance.random()) for _ in range(CALLS * TEXTS_A_CALL)]
    starts = [chance.randrange(len(words) - length) for length in lengths]
    texts = [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]
    return [texts[call::CALLS] for call in range(CALLS)]


@contextlib.contextmanager
def ours(model: str, weights: str) -> Iterator[Embed]:
    def embed(calls: list[list[str]]) -> tuple[float, NDArray[np.float32]]:
        started, vectors = time.perf_counter(), []
        for texts in calls:
            body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}
            url = f"http://127.0.0.1:{port}/v1/embeddings"
            with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
                found = (base64.b64decode(one["embedding"]) for one in json.load(reply)["data"])
                vectors += [np.frombuffer(one, np.float32) for one in found]
        return time.perf_counter() - started, np.array(vectors)

    port = str(free_port())
    with serving(paddock_command(model, port, "--weights", weights, "--workers", "1"), port):
        yield embed


@contextlib.contextmanager
def peer(name: str, model: str, weights: str) -> Iterator[Embed]:
    driver, pipe = Path(__file__).with_name("embedding_driver.py"), subprocess.PIPE
    command = [str(PEERS / "venv/bin/python"), str(driver), name, model, weights]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:

        def embed(calls: list[list[str]]) -> tuple[float, NDArray[np.float32]]:
            assert child.stdout
            print(json.dumps(calls), file=child.stdin, flush=True)
            seconds, vectors = json.loads(child.stdout.readline())
            return seconds, np.array(vectors, np.float32)

        yield embed


def compare(model: str, weights: str, words: list[str], rounds: int) -> None:
    chance = random.Random(0)
    with contextlib.ExitStack() as stack:
        contenders = {PADDOCK: stack.enter_context(ours(model, weights))}
        contenders |= {one: stack.enter_context(peer(one, model, weights)) for one in PEER_NAMES}
        exact = stack.enter_context(peer(PEER_NAMES[0], model, "f32"))
        sample = mixed_texts(words, chance)[:2]
        cosines = {name: _least_cosine(one, exact, sample) for name, one in contenders.items()}
        inputs = [mixed_texts(words, chance) for _ in range(rounds)]
        seconds = take_turns(contenders, inputs, lambda embed, calls: embed(calls)[0])
    best = min(PEER_NAMES, key=lambda name: statistics.median(seconds[name]))
    ratios = [a / b for a, b in zip(seconds[best], seconds[PADDOCK], strict=True)]
    cells = [
        f"{CALLS * TEXTS_A_CALL / statistics.median(own):.0f} ({cosines[name]:.5f})"
        for name, own in seconds.items()
    ]
    cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"| {model} | {weights} | {' | '.join(cells)} |", flush=True)


def _least_cosine(embed: Embed, exact: Embed, calls: list[list[str]]) -> float:
    a, b = (one(calls)[1] for one in (embed, exact))
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="some thousand words of prose")
    parser.add_argument("--models", nargs="+", default=["sentence-transformers/all-MiniLM-L6-v2"])
    parser.add_argument("--weights", nargs="+", choices=["f32", "int8"], default=["f32", "int8"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    words = re.findall(r"\S+", arguments.text.read_text())
    print("Texts a second, and the least cosine with sentence-transformers in f32.")
    print(f"| model | weights | {PADDOCK} | {' | '.join(PEER_NAMES)} | over the faster |")
    for model in arguments.models:
        for weights in arguments.weights:
            compare(model, weights, words, arguments.rounds)


if __name__ == "__main__":
    main()
