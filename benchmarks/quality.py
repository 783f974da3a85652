"""Mean distance of each token's log-probability from float32 transformers, beside llama.cpp's."""

import argparse
import hashlib
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from gguf_sizes import bits_a_weight
from numpy.typing import NDArray
from peer_files import CORES, PEERS, TYPES, gguf_of, made, models_folder, run_tool
from steps import make_engine

from paddock.contract.requests import EngineRequest, Generate
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub.locate import locate
from paddock.models.graph.measure import measure, parameters

# llama-perplexity scores the second half of each chunk, so everyone is judged on those tokens.
CONTEXT, CHUNKS = 512, 6
SCORED = slice(CONTEXT // 2, CONTEXT - 1)
# The GGUF type that each of our own formats is set against.
RIVALS = {"int4": "Q4_K_S", "int5": "Q5_K_S", "int6": "Q6_K", "int8": "Q8_0"}

Array = NDArray[np.float32]
Tokens = NDArray[np.int32]


def run_llama_cpp(gguf: Path, text: str) -> tuple[Tokens, Array]:
    """The chunks' tokens, and the log-probabilities of the scored ones."""
    with tempfile.TemporaryDirectory() as scratch:
        source, dump = Path(scratch, "text"), Path(scratch, "logits")
        source.write_text(text)
        command: list[str | Path] = [PEERS / "bin/llama-perplexity", "-m", gguf, "-f", source]
        sizes = ["-c", str(CONTEXT), "--chunks", str(CHUNKS)]
        run_tool(*command, *sizes, "-t", str(CORES), "--save-all-logits", dump)
        data = dump.read_bytes()
    # A tag, three sizes, the tokens; then for each position a scale, an offset and 16-bit levels.
    _, vocabulary, chunks = np.frombuffer(data, np.int32, 3, 8)
    tokens = np.frombuffer(data, np.int32, chunks * CONTEXT, 20).reshape(chunks, CONTEXT)
    row = [("scale", "f4"), ("offset", "f4"), ("levels", "u2", vocabulary + vocabulary % 2)]
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes)
    levels = rows["levels"][range(len(rows)), tokens[:, 1:][:, SCORED].ravel()]
    # Level 0 means "at most this", and is no measurement.
    return tokens, np.where(levels > 0, rows["offset"] + rows["scale"] * levels, np.nan)


def run_transformers(folder: Path, tokens: Tokens) -> Array:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    scores = []
    for chunk in torch.tensor(tokens).long():
        with torch.no_grad():
            logprobs = model(chunk[None]).logits[0].log_softmax(-1)
        scores.append(logprobs[range(CONTEXT - 1), chunk[1:]][SCORED].numpy())
    return np.concatenate(scores)


def run_paddock(folder: Path, tokens: Tokens, weights: str, kv: str, isa: str) -> Array:
    engine, scores = make_engine(folder, weights, CONTEXT, isa, kv), []
    for chunk in tokens.tolist():
        engine.add(EngineRequest(0, chunk, Generate(0, prompt_logprobs=0)))
        while not (outputs := engine.step().outputs):
            pass
        scores += [score.logprob for score in list(outputs[0].prompt_logprobs or ())[SCORED]]
    return np.array(scores, np.float32)


class Judge:
    """Keeps the scores of float32 and of llama.cpp on disk, since Paddock does not change them."""

    def __init__(self, model: str, text: str, kinds: list[str]) -> None:
        name = hashlib.sha256(f"{CONTEXT} {CHUNKS} {text}".encode()).hexdigest()[:16]
        self._folder = models_folder(model) / "scores" / name
        self.theirs: dict[str, Array] = {}
        for kind in kinds:
            file = gguf_of(model, kind)
            version = max(one.stat().st_mtime_ns for one in (file, PEERS / "bin/llama-perplexity"))
            run = partial(run_llama_cpp, file, text)
            self.tokens, self.theirs[kind] = self._kept(f"{kind}-{version}", run)
        folder = locate(model)
        [self._exact] = self._kept("float32", lambda: [run_transformers(folder, self.tokens)])
        self.measured = ~np.isnan(list(self.theirs.values())).any(axis=0)

    def distance(self, scores: Array) -> float:
        return float(np.abs(self._exact - scores)[self.measured].mean())

    def cells(self, scores: Array) -> str:
        perplexity = np.expm1((self._exact - scores)[self.measured].mean())
        return f"{self.distance(scores):.4f} | {perplexity:+.1%}"

    def _kept(self, name: str, run: Callable[[], Sequence[Any]]) -> list[Any]:
        with np.load(made(self._folder / f"{name}.npz", lambda new: np.savez(new, *run()))) as kept:
            return list(kept.values())


def print_head(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")


def judge_files(judge: Judge, arguments: argparse.Namespace) -> None:
    print_head("file", "bits", "Paddock", "perplexity", "llama.cpp", "perplexity", "ratio")
    for kind in arguments.types:
        path, theirs = locate(str(file := gguf_of(arguments.model, kind))), judge.theirs[kind]
        weights = Checkpoint.open(path).stored_format
        ours = run_paddock(path, judge.tokens, weights, "f16", arguments.instruction_set)
        row = f"{kind} | {bits_a_weight(file):.2f} | {judge.cells(ours)} | {judge.cells(theirs)}"
        print(f"| {row} | {judge.distance(ours) / judge.distance(theirs):.2f} |", flush=True)


def judge_formats(judge: Judge, arguments: argparse.Namespace) -> None:
    both = "bits", "distance", "perplexity"
    print_head("weights", "KV cache", *both, "llama.cpp's", *both, "ratio")
    folder = locate(arguments.model)
    for weights, kv in product(arguments.weights, arguments.kv_cache_dtypes):
        graph = Checkpoint.open(folder).graph_in(weights)
        ours = run_paddock(folder, judge.tokens, weights, kv, arguments.instruction_set)
        bits, rival = 8 * measure(graph).weights / parameters(graph), " | " * 4
        if kind := RIVALS.get(weights):
            theirs, their_bits = judge.theirs[kind], bits_a_weight(gguf_of(arguments.model, kind))
            ratio = judge.distance(ours) / judge.distance(theirs)
            rival = f"{kind} | {their_bits:.2f} | {judge.cells(theirs)} | {ratio:.2f}"
        print(f"| {weights} | {kv} | {bits:.2f} | {judge.cells(ours)} | {rival} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="at least 3,072 tokens of prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--types", nargs="*", type=str.upper, default=TYPES, help="of GGUF files")
    parser.add_argument("--weights", nargs="*", default=["int4", "int5", "int6"])
    parser.add_argument("--kv-cache-dtypes", nargs="+", default=["f16"], help="for --weights")
    parser.add_argument("--instruction-set", default="auto")
    parser.add_argument("--prepare", action="store_true", help="score all but Paddock")
    arguments = parser.parse_args()
    rivals = [RIVALS[weights] for weights in arguments.weights if weights in RIVALS]
    # The tokens are llama.cpp's, so it must run on some file.
    kinds = list(dict.fromkeys(arguments.types + rivals)) or ["Q8_0"]
    judge = Judge(arguments.model, arguments.text.read_text(), kinds)
    print(f"Over {judge.measured.sum()} tokens.")
    if arguments.types and not arguments.prepare:
        judge_files(judge, arguments)
    if arguments.weights and not arguments.prepare:
        judge_formats(judge, arguments)


if __name__ == "__main__":
    main()
