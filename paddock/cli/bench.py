"""`paddock bench`"""

import json
import secrets
import sys
from typing import Any

import click

from paddock.cli.options import command as options
from paddock.cli.options.connection import Connection, connects
from paddock.cli.options.workload import takes_load


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("it must be a JSON object")
    return value


@click.command()
@click.option("--url", help="An OpenAI-style server. [default: Paddock's gRPC port]")
@takes_load
@click.option("--seed", type=int, help="[default: fresh prompts for each run]")
@click.option(
    "--extra-body", type=options.Parsed("json", _json_object), default="{}", help="More fields."
)
@click.option("--model", metavar="NAME", help="[default: the first that the server lists]")
@options.count_option("--vocab-size", help="Random tokens are below this. [default: the server's]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--output", type=click.File("w", lazy=False), help="Also write the JSON to a file.")
@connects
def bench(as_json: bool, output: Any, **given: Any) -> None:
    """Measure a running server's throughput and latency. Exits with 1 if a request failed."""
    import uvloop
    from rich.console import Console

    from paddock.bench.report import SPECULATIVE_TOKENS_PER_CHUNK, show

    summary = uvloop.run(_measure(**given))
    text = json.dumps(summary, indent=2)
    if output:
        print(text, file=output, flush=True)
    if as_json:
        click.echo(text)
    else:
        show(summary, Console(markup=False, highlight=False, emoji=False))
    if not given["dataset"] and summary["tokens_per_chunk"] > SPECULATIVE_TOKENS_PER_CHUNK:
        options.warn(
            f"a chunk had {summary['tokens_per_chunk']:.1f} tokens on average. If the server "
            "speculates, random prompts flatter it, since their answers repeat themselves: "
            "give --dataset, or serve with --no-prompt-lookup"
        )
    sys.exit(1 if summary["failed"] else 0)


async def _measure(
    url: str | None,
    connection: Connection,
    model: str | None,
    extra_body: dict[str, Any],
    seed: int | None,
    vocab_size: int | None,
    **load: Any,
) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import Progress

    from paddock.bench.load import Load
    from paddock.bench.targets import GrpcTarget, HttpTarget, Target
    from paddock.clients.tls import ssl_context

    target: Target
    if url:
        tls = ssl_context(connection.security)
        target = HttpTarget(url, model, extra_body, connection.flagged_key, tls)
    else:
        target = GrpcTarget(connection.address, model, extra_body, connection.security)
    console = Console(stderr=True)
    # Redrawn only when a request ends: the server may be sharing these cores.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        row = bar.add_task("Requests", total=None)
        return await Load(**load).measure(
            target,
            secrets.randbits(32) if seed is None else seed,
            vocab_size,
            lambda total: bar.update(row, total=total, advance=1, refresh=True),
        )
