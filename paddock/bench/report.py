"""Sums timings up, as JSON and as a table."""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Column, Table

from paddock.bench.targets import Timing

FORMAT_VERSION = 1
# Without speculation a chunk has one token, but for those that end in part of a character.
SPECULATIVE_TOKENS_PER_CHUNK = 1.2

_RATES = {
    "requests_per_second": "requests",
    "input_tokens_per_second": "input tokens",
    "output_tokens_per_second": "output tokens",
    "total_tokens_per_second": "total tokens",
}
_LATENCIES = {
    "time_to_first_token_ms": "time to first token",
    "time_per_output_token_ms": "time per output token",
    "token_gap_ms": "gap between tokens",
    "latency_ms": "whole request",
}


def summarise(timings: list[Timing]) -> dict[str, Any]:
    """Failed requests add to the duration, but to no throughput or latency."""
    done = [timing for timing in timings if timing.error is None]
    seconds = max(t.ended for t in timings) - min(t.sent for t in timings)
    inputs, outputs = sum(t.input_tokens for t in done), sum(t.output_tokens for t in done)
    amounts = len(done), inputs, outputs, inputs + outputs
    samples = (
        [t.arrivals[0] - t.sent for t in done],
        [(t.ended - t.arrivals[0]) / (t.output_tokens - 1) for t in done if t.output_tokens > 1],
        [later - earlier for t in done for earlier, later in pairwise(t.arrivals)],
        [t.ended - t.sent for t in done],
    )
    return {
        "format_version": FORMAT_VERSION,
        "completed": len(done),
        "failed": len(timings) - len(done),
        "errors": dict(Counter(t.error for t in timings if t.error is not None)),
        "seconds": seconds,
        "input_tokens": inputs,
        "output_tokens": outputs,
        "tokens_per_chunk": outputs / max(1, sum(len(t.arrivals) for t in done)),
        **{key: amount / seconds for key, amount in zip(_RATES, amounts, strict=True)},
        **{key: _spread(values) for key, values in zip(_LATENCIES, samples, strict=True)},
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    median, p99 = np.percentile(seconds, [50, 99]) * 1000
    return {"mean": float(np.mean(seconds)) * 1000, "median": float(median), "p99": float(p99)}


def show(summary: dict[str, Any], console: Console) -> None:
    console.print(
        f"{summary['model']}, {summary['workload']}: {summary['completed']} completed and "
        f"{summary['failed']} failed in {summary['seconds']:.1f} s\n",
        soft_wrap=True,
    )
    rates = Table("throughput", Column("a second", justify="right"), box=None, pad_edge=False)
    for key, label in _RATES.items():
        rates.add_row(label, f"{summary[key]:.2f}")
    columns = [Column(name, justify="right") for name in ("mean", "median", "p99")]
    latencies = Table("latency, ms", *columns, box=None, pad_edge=False)
    for key, label in _LATENCIES.items():
        if summary[key]:
            latencies.add_row(label, *(f"{value:.1f}" for value in summary[key].values()))
    console.print(rates, "", latencies)
    for error, count in Counter[str](summary["errors"]).most_common(5):
        console.print(f"{count} failed: {error!r}", style="red", soft_wrap=True)
