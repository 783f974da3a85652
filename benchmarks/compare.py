"""Paddock, ik_llama.cpp and llama.cpp serve the same GGUF files, and take turns over HTTP."""

import argparse
import contextlib
import os
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from contenders import GGUF_PEERS, PADDOCK, gguf_peer, paddock, serving_all
from gguf_sizes import memory_and_load, stored_bytes_a_token
from peer_files import TYPES, gguf_of
from results import Cell, print_tables, record
from shaped_models import VOCAB_SIZE, following, shaped_gguf
from shapes import SHAPES
from steps import unpin
from turns import Client, decode_speed, first_token_seconds, take_turns, whole_speed

from limits import probing
from paddock.bench.targets import Timing
from paddock.bench.workloads import Task

TRAINED = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MODELS = {name: shape.title for name, shape in SHAPES.items()} | {"1.7b": "SmolLM2-1.7B"}
# Those that run in every type. The others run in the type that most of their files have.
IN_ALL_TYPES = ["8b", "30b-a3b", "1.7b"]
SHORT = ["prefill", "stream", "batch", "memory"]
CONTEXTS = {"512": 512, "8k": 8192, "32k": 32768}

PROMPT, STREAMS, PIECE = 384, 16, 1024
SHARED, TURNS, TURN_PROMPT, TURN_ANSWER = 2048, 3, 64, 16
# A trained model is held to " the": a token that is only part of a character is not streamed.
HELD = 260

Rounds = dict[str, list[float]]
Measured = Iterator[tuple[str, Rounds]]


def tokens(count: int) -> list[int]:
    return random.choices(range(1000, VOCAB_SIZE), k=count)


@dataclass(frozen=True)
class Match:
    """All servers on one file."""

    file: Path
    is_trained: bool
    peers: list[str]
    rounds: int
    bandwidth: Callable[[], float]

    def short(self, measures: list[str]) -> Measured:
        if "memory" in measures:
            memory, load = memory_and_load(self.file)
            yield from [("memory", {PADDOCK: [memory]}), ("load", {PADDOCK: [load]})]
        if not set(measures) - {"memory"}:
            return
        context = SHARED + 512
        with serving_all([ours := paddock(self.file, context)]):
            if {"prefill", "stream", "agent"} & set(measures):
                with self._clients(
                    ours.port, context if "agent" in measures else 512, 1
                ) as clients:
                    if "prefill" in measures:
                        yield "prefill", self._prefill(clients)
                    if "stream" in measures:
                        yield from self._stream(clients)
                    if "agent" in measures:
                        yield "agent", self._agent(clients)
            if "batch" in measures:
                with self._clients(ours.port, 256, STREAMS) as clients:
                    yield "batch", self._batch(clients)

    def long(self, contexts: list[int]) -> Measured:
        """One prompt is read once, in pieces that are dealt to the rounds in turn."""
        prompt, room = tokens(max(contexts)), max(contexts) + 256
        seconds: Rounds = {name: [] for name in [PADDOCK, *self.peers]}
        ours = paddock(self.file, room)
        with serving_all([ours]), self._clients(ours.port, room, 1) as clients:
            for context in sorted(contexts):
                if context < PIECE:
                    yield from self._within_a_piece(clients, context)
                    continue
                ends = range(PIECE * (len(seconds[PADDOCK]) + 1), context + 1, PIECE)
                for name, more in take_turns(
                    clients, [prompt[:end] for end in ends], _read
                ).items():
                    seconds[name] += more
                speeds = {
                    name: [PIECE / statistics.mean(own[n :: self.rounds]) for n in range(hands)]
                    for name, own in seconds.items()
                    for hands in [min(self.rounds, len(own))]
                }
                yield f"prefill at {context:,}", speeds
                tasks = [Task(prompt[:context], 24)] * self.rounds
                yield f"stream at {context:,}", take_turns(clients, tasks, _decode_from_cache)

    def _within_a_piece(self, clients: dict[str, Client], context: int) -> Measured:
        """Each round has a fresh prompt, and a stream that goes on from it."""
        tasks = [Task(tokens(context), 24) for _ in range(self.rounds)]
        timings: dict[str, list[Timing]] = {}

        def measure(client: Client, task: Task) -> float:
            timings.setdefault(client.port, []).extend(client.run([task]))
            return context / first_token_seconds(timings[client.port][-1])

        yield f"prefill at {context}", take_turns(clients, tasks, measure)
        yield (
            f"stream at {context}",
            {name: [decode_speed([one]) for one in timings[c.port]] for name, c in clients.items()},
        )

    @contextlib.contextmanager
    def _clients(self, our_port: str, context: int, slots: int) -> Iterator[dict[str, Client]]:
        launches = {name: gguf_peer(name, self.file, context, slots) for name in self.peers}
        ports = {PADDOCK: our_port} | {name: one.port for name, one in launches.items()}
        extra = {"logit_bias": {str(HELD): 100}} if self.is_trained else {}
        clients = {name: Client(port, extra) for name, port in ports.items()}
        with serving_all(list(launches.values())):
            for client in clients.values():
                client.run([Task(tokens(max(1, 32 // slots)), 2) for _ in range(slots)], slots)
            yield clients

    def _prefill(self, clients: dict[str, Client]) -> Rounds:
        prompts = [tokens(PROMPT) for _ in range(self.rounds)]
        return take_turns(clients, prompts, lambda client, one: PROMPT / _read(client, one))

    def _stream(self, clients: dict[str, Client]) -> Measured:
        bandwidths: list[float] = []

        def measure(client: Client, task: Task) -> float:
            # The host's bandwidth moves from second to second, so it is read on both sides.
            before = self.bandwidth() if (is_ours := client is clients[PADDOCK]) else 0
            speed = decode_speed(client.run([task]))
            if is_ours:
                bandwidths.append((before + self.bandwidth()) / 2)
            return speed

        tasks = [Task(tokens(4), 20 if self.is_trained else 40) for _ in range(self.rounds)]
        yield "stream", (speeds := take_turns(clients, tasks, measure))
        read, turns = stored_bytes_a_token(self.file), zip(speeds[PADDOCK], bandwidths, strict=True)
        yield "share", {PADDOCK: [read * speed / most / 1e9 for speed, most in turns]}
        yield "bandwidth", {PADDOCK: bandwidths}

    def _batch(self, clients: dict[str, Client]) -> Rounds:
        answer = 8 if self.is_trained else 12
        batches = [[Task(tokens(2), answer) for _ in range(STREAMS)] for _ in range(self.rounds)]
        return take_turns(clients, batches, lambda one, own: decode_speed(one.run(own, STREAMS)))

    def _agent(self, clients: dict[str, Client]) -> Rounds:
        """Each round is a new conversation, after a prompt that all share and that is cached."""
        shared = tokens(SHARED)
        for client in clients.values():
            _read(client, shared)
        traces = [list(self._conversation(shared)) for _ in range(self.rounds)]
        return take_turns(clients, traces, lambda client, trace: whole_speed(client.run(trace)))

    def _conversation(self, shared: list[int]) -> Iterator[Task]:
        history = shared.copy()
        for _ in range(TURNS):
            history += tokens(TURN_PROMPT)
            yield Task(history.copy(), TURN_ANSWER)
            for _ in range(TURN_ANSWER):
                history.append(HELD if self.is_trained else following(history[-1]))


def _read(client: Client, prompt: list[int]) -> float:
    return first_token_seconds(*client.run([Task(prompt, 1)]))


def _decode_from_cache(client: Client, task: Task) -> float:
    [timing] = client.run([task])
    # Reading it all again would take as long as thousands of steps, and spoil the prefill's figure.
    if first_token_seconds(timing) > 10 * (timing.ended - timing.arrivals[0]):
        raise RuntimeError("a server did not keep the prompt in its cache")
    return decode_speed([timing])


@contextlib.contextmanager
def probing_bandwidth() -> Iterator[Callable[[], float]]:
    """The probe pins this thread only while it reads, since servers would inherit that."""
    with probing() as probe:
        pinned = os.sched_getaffinity(0)

        def bandwidth() -> float:
            os.sched_setaffinity(0, pinned)
            speed = statistics.median(probe("bandwidth") for _ in range(3))
            unpin()
            return speed

        unpin()
        yield bandwidth


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = [*SHORT, "agent", *CONTEXTS]
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--types", nargs="+", type=str.upper)
    parser.add_argument("--measures", nargs="+", choices=measures, default=measures)
    parser.add_argument(
        "--slow-types",
        nargs="+",
        type=str.upper,
        default=["Q4_K_M", "MXFP4_MOE"],
        help="those of --types that get agent, 512, 8k and 32k",
    )
    parser.add_argument("--peers", nargs="*", choices=list(GGUF_PEERS), default=list(GGUF_PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="a JSON file to add to, for results.py")
    parser.add_argument("--prepare", action="store_true", help="only make the model files")
    return parser.parse_args()


def plan(arguments: argparse.Namespace) -> Iterator[tuple[str, str, Path, list[str]]]:
    """Each file with its measures. It makes the files that are missing."""
    for model in arguments.models:
        shape = SHAPES.get(model)
        usual = [shape.usual_type] if shape and model not in IN_ALL_TYPES else TYPES
        for kind in arguments.types or usual:
            own = [
                one for one in arguments.measures if one in SHORT or kind in arguments.slow_types
            ]
            if short := [one for one in own if one not in CONTEXTS]:
                file = shaped_gguf(model, kind, shape.layers) if shape else gguf_of(TRAINED, kind)
                yield model, kind, file, short
            if shape and (long := [one for one in own if one in CONTEXTS]):
                yield model, kind, shaped_gguf(model, kind, shape.layers_for_contexts), long


def main() -> None:
    arguments = parse_arguments()
    planned, cells = list(plan(arguments)), []
    if arguments.prepare:
        print(*(file for _, _, file, _ in planned), sep="\n")
        return
    with probing_bandwidth() as bandwidth:
        for model, kind, file, measures in planned:
            # ik_llama.cpp does not have Nemotron-H.
            peers = [one for one in arguments.peers if model != "nemotron-3" or "ik_" not in one]
            match = Match(file, model not in SHAPES, peers, arguments.rounds, bandwidth)
            contexts = [CONTEXTS[one] for one in measures if one in CONTEXTS]
            for measure, rounds in match.long(contexts) if contexts else match.short(measures):
                cells.append(record(Cell(MODELS[model], kind, measure, rounds), arguments.results))
    print_tables(cells)


if __name__ == "__main__":
    main()
