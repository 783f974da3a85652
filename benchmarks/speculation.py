"""Times speculation against plain decoding. Engines take short turns, so noise hits all alike."""

import argparse
import time
from collections import defaultdict
from typing import Any, NamedTuple

import paddock

TURN_SECONDS = 0.02
CODE = '''\
def summarize(orders):
    """Returns the number of orders, their total value, and the best customer."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        value = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            value -= value * order["discount"] / 100
        totals[order["customer"]] = totals.get(order["customer"], 0) + value
    if not totals:
        return {"count": 0, "value": 0, "best": None}
    best = max(totals, key=totals.get)
    return {"count": len(orders), "value": round(sum(totals.values()), 2), "best": best}
'''
EDIT = f"```python\n{CODE}```\nRename `totals` to `spent`, and write out the whole function."
TOPICS = ["tides", "bread", "volcanoes", "chess", "bees", "printing", "glaciers", "radio"]


class Workload(NamedTuple):
    questions: list[str]
    max_tokens: int
    temperature: float


WORKLOADS = {
    "edit": Workload([EDIT], 190, 0),
    "explain": Workload(["Explain how a hash table works."], 150, 0),
    "story": Workload(["Write a story about a lighthouse keeper."], 150, 1),
    "batch": Workload(
        [f"{ask} {one}." for one in TOPICS for ask in ("Explain", "Praise")], 64, 0.7
    ),
}


class Runner:
    def __init__(self, engine: paddock.Engine, workload: Workload, number: int) -> None:
        self.engine, self.seconds, self.steps = engine, 0.0, 0
        self.tokens = defaultdict[str, list[int]](list)
        for seed, question in enumerate(workload.questions, number):
            name = engine.add_request(
                [{"role": "user", "content": question}],
                max_tokens=workload.max_tokens,
                temperature=workload.temperature,
                seed=seed,
                cache_salt=str(number),
            )
            self.tokens[name] = []

    @property
    def made(self) -> int:
        return sum(map(len, self.tokens.values()))

    def take_turn(self) -> None:
        started = time.perf_counter()
        while (
            self.engine.has_unfinished_requests() and time.perf_counter() < started + TURN_SECONDS
        ):
            self.steps += 1
            for response in self.engine.step():
                for piece in response.choices:
                    self.tokens[response.id] += piece.token_ids
        self.seconds += time.perf_counter() - started


def race(engines: list[paddock.Engine], workload: Workload, number: int) -> list[Runner]:
    plain, *others = runners = [Runner(engine, workload, number) for engine in engines]
    while going := [one for one in runners if one.engine.has_unfinished_requests()]:
        min(going, key=lambda one: one.made).take_turn()
    if any(list(one.tokens.values()) != list(plain.tokens.values()) for one in others):
        raise SystemExit("speculation changed an answer")
    return runners


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument(
        "--control", action="store_true", help="a second plain engine shows the noise"
    )
    arguments = parser.parse_args()
    shared = {"weights": arguments.weights, "max_model_len": 2048, "kv_cache_size": "600MiB"}
    plain: dict[str, Any] = {"prompt_lookup": False}
    drafters = [plain, {}, plain | {"draft_model": arguments.draft_model}]
    drafters += [plain] if arguments.control else []
    engines = [paddock.Engine(arguments.model, **shared, **drafter) for drafter in drafters]
    for engine in engines:
        engine.generate("Warm the caches up. " * 8, max_tokens=4)

    print("Plain tokens a second; then each one's speed over that, and its share of the steps.")
    print(
        "| workload | plain | prompt lookup | draft model |" + " plain again |" * arguments.control
    )
    for name in arguments.workloads:
        rounds = [race(engines, WORKLOADS[name], number) for number in range(arguments.rounds)]
        seconds = [sum(runner.seconds for runner in own) for own in zip(*rounds, strict=True)]
        steps = [sum(runner.steps for runner in own) for own in zip(*rounds, strict=True)]
        cells = [name, f"{sum(first.made for first, *_ in rounds) / seconds[0]:.1f}"]
        cells += [
            f"{seconds[0] / seconds[n]:.2f} ({steps[n] / steps[0]:.0%})"
            for n in range(1, len(engines))
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
