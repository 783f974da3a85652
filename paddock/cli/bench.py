"""`paddock bench`"""

import json
import secrets
import sys
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click

from paddock.bench.workloads import WORKLOADS, Lengths, Task, arrival_times
from paddock.cli import options
from paddock.errors import PaddockError


def _lengths(text: str) -> Lengths:
    low, _, high = text.partition("-")
    bounds = [int(part) for part in (low, high or low) if part.strip().isdecimal()]
    if len(bounds) < 2 or not 0 < bounds[0] <= bounds[1] <= 2**24:
        raise ValueError(f"{text!r} is not a length such as 128, or a range such as 32-224")
    return Lengths(*bounds)


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("it must be a JSON object")
    return value


_LENGTHS = options.Parsed("n[-m]", _lengths)


@dataclass(frozen=True)
class _Job:
    workload: str
    dataset: Path | None
    requests: int | None
    concurrency: int | None
    prompt_tokens: Lengths | None
    output_tokens: Lengths | None
    rate: float | None
    cv: float
    seed: int | None
    extra_body: dict[str, Any]
    model: str | None
    vocab_size: int | None
    url: str | None
    api_key: str | None
    host: str
    grpc_port: int


@click.command(context_settings={"show_default": True})
@click.option("--url", help="An OpenAI-style server. [default: Paddock's gRPC port]")
@options.host_option
@options.grpc_port_option
@click.option(
    "--workload", type=click.Choice(list(WORKLOADS)), default="chat", help="What to send."
)
@click.option("--dataset", type=Path, metavar="FILE", help="Prompts: ShareGPT or JSON Lines.")
@options.count_option("--requests", help="How many. [default: the workload's, or the whole file]")
@options.count_option("--concurrency", help="The most at once. [default: no limit with --rate]")
@click.option("--prompt-tokens", type=_LENGTHS, help="The length of random prompts.")
@click.option("--output-tokens", type=_LENGTHS, help="The length of answers.")
@click.option(
    "--rate", type=options.Between(1e-6, 1e9), help="Requests a second, not a closed loop."
)
@click.option(
    "--cv", type=options.Between(0, 100), default=1.0, help="Gaps' variation; 1 is Poisson."
)
@click.option("--seed", type=int, help="[default: fresh prompts for each run]")
@click.option(
    "--extra-body", type=options.Parsed("json", _json_object), default="{}", help="More fields."
)
@click.option("--model", metavar="NAME", help="[default: the first that the server lists]")
@options.count_option("--vocab-size", help="Random tokens are below this. [default: the server's]")
@click.option("--api-key", metavar="KEY", help="Sent to --url as a bearer token.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--output", type=click.File("w", lazy=False), help="Also write the JSON to a file.")
def bench(as_json: bool, output: Any, **given: Any) -> None:
    """Measure a running server's throughput and latency. Exits with 1 if a request failed."""
    import uvloop
    from rich.console import Console

    from paddock.bench.report import show

    summary = uvloop.run(_measure(_Job(**given)))
    text = json.dumps(summary, indent=2)
    if output:
        print(text, file=output, flush=True)
    if as_json:
        click.echo(text)
    else:
        show(summary, Console(markup=False, highlight=False, emoji=False))
    sys.exit(1 if summary["failed"] else 0)


async def _measure(job: _Job) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import Progress

    from paddock.bench.report import summarise
    from paddock.bench.runner import run_tasks
    from paddock.bench.targets import GrpcTarget, HttpTarget, Target

    seed = secrets.randbits(32) if job.seed is None else job.seed
    target: Target
    if job.url:
        target = HttpTarget(job.url, job.model, job.extra_body, job.api_key)
    else:
        target = GrpcTarget(
            options.grpc_address(job.host, job.grpc_port), job.model, job.extra_body
        )
    try:
        model, vocab_size = await target.connect()
        tasks = _tasks(job, job.vocab_size or vocab_size, seed)
        at_once = job.concurrency or (
            len(tasks) if job.rate else WORKLOADS[job.workload].concurrency
        )
        arrivals = arrival_times(len(tasks), job.rate, job.cv, seed)
        console = Console(stderr=True)
        # Redrawn only when a request ends: the server may be sharing these cores.
        with Progress(
            console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
        ) as bar:
            row = bar.add_task("Requests", total=len(tasks))
            timings = await run_tasks(
                target, tasks, arrivals, at_once, lambda: bar.update(row, advance=1, refresh=True)
            )
    finally:
        await target.close()
    name = job.dataset.name if job.dataset else job.workload
    settings = {"concurrency": at_once, "rate": job.rate, "cv": job.cv, "seed": seed}
    return {"model": model, "workload": name, **settings, **summarise(timings)}


def _tasks(job: _Job, vocab_size: int, seed: int) -> list[Task]:
    from paddock.bench.datasets import read_tasks

    names = ("requests", "prompt_tokens", "output_tokens")
    changes = {name: getattr(job, name) for name in names if getattr(job, name)}
    workload = replace(WORKLOADS[job.workload], **changes)
    if job.dataset is None:
        return workload.tasks(vocab_size, seed)
    if job.prompt_tokens:
        raise PaddockError("--prompt-tokens is for random prompts, and --dataset brings its own")
    stored = read_tasks(job.dataset)
    tasks = list(islice(cycle(stored), job.requests or len(stored)))
    if job.output_tokens is None:
        return tasks
    sized = replace(workload, requests=len(tasks)).tasks(vocab_size, seed)
    return [Task(task.prompt, one.output_tokens) for task, one in zip(tasks, sized, strict=True)]
