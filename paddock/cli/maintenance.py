"""`paddock drain` and `paddock restart`"""

import click

from paddock.cli.options.connection import Connection, connects

_WORKER = click.IntRange(0, 2**32 - 1)
admin_key = click.option(
    "--admin-key", metavar="KEY", help="Not needed on the server's host, by its user or root."
)


@click.command()
@click.argument("worker", type=_WORKER)
@click.option("--resume", is_flag=True, help="Let it serve again.")
@admin_key
@connects
def drain(worker: int, resume: bool, connection: Connection) -> None:
    """Move WORKER's streams to the other workers, and send it no more."""
    with connection.client() as client:
        client.drain(worker, resume=resume, timeout=30)
    click.echo(f"Worker {worker} {'serves again' if resume else 'is drained'}.")


@click.command()
@click.argument("workers", type=_WORKER, nargs=-1)
@admin_key
@connects
def restart(workers: tuple[int, ...], connection: Connection) -> None:
    """Replace the processes of WORKERS, or of all, one at a time. No request fails."""
    with connection.client() as client:
        if not workers:  # listing them would take an API key, which an admin may not have
            client.restart()
            click.echo("Every worker has restarted.")
        for worker in workers:
            client.restart(worker)
            click.echo(f"Worker {worker} has restarted.")
