"""`paddock status`"""

import json

import click

from paddock.affinity.notation import format_list, format_size
from paddock.cli import options


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print what GET /status returns.")
@options.host_option
@options.grpc_port_option
def status(as_json: bool, host: str, grpc_port: int) -> None:
    """Show a running server's workers."""
    from rich.console import Console
    from rich.table import Table

    from paddock.client import Client
    from paddock.status_json import status_json

    with Client(options.grpc_address(host, grpc_port)) as client:
        state = client.status(timeout=10)
    if as_json:
        click.echo(json.dumps(status_json(state), indent=2))
        return

    headings = "worker", "pid", "state", "CPUs", "threads", "nodes", "running", "waiting", "KV used"
    table = Table(*headings, box=None, pad_edge=False)
    for worker in state.workers:
        cells = (
            worker.id,
            worker.pid or "-",
            worker.state + (f" ({worker.restarts} restarts)" if worker.restarts else ""),
            format_list(worker.cpus),
            worker.threads,
            ",".join(map(str, worker.memory_nodes)),
            worker.running,
            worker.waiting,
            f"{worker.kv_cache.used_blocks / worker.kv_cache.total_blocks:.0%}",
        )
        table.add_row(*map(str, cells))
    isa = "/".join({worker.instruction_set for worker in state.workers} - {""})
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(
        f"{state.model}: {'ready' if state.ready else 'not ready'}, {state.weights} weights, "
        f"{isa or state.backend} kernels",
        soft_wrap=True,
    )
    console.print(table)
    kernels = Table("worker", "really on CPUs", "resident memory", box=None, pad_edge=False)
    for worker in state.workers:
        shares = [f"{format_size(one.bytes)} on node {one.node}" for one in worker.resident_memory]
        strays = bool(set(worker.actual_cpus).difference(worker.cpus))
        cpus = format_list(worker.actual_cpus) + (" (outside the plan)" if strays else "")
        kernels.add_row(str(worker.id), cpus, ", ".join(shares), style="red" if strays else None)
    console.print("", kernels, sep="\n")
    if state.cpu_throttled_seconds:
        console.print(f"\nThe CPU quota has withheld {state.cpu_throttled_seconds:.1f} s so far.")
