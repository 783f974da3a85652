"""The `paddock` command. Each subcommand imports what it needs when it runs."""

import gc
import io
import os
import sys

import click

from paddock.affinity import PlacementError
from paddock.cli.batch import batch
from paddock.cli.bench import bench
from paddock.cli.chat import chat
from paddock.cli.doctor import doctor
from paddock.cli.loading import load, reload, unload
from paddock.cli.maintenance import drain, restart
from paddock.cli.plan import plan
from paddock.cli.pull import pull
from paddock.cli.serve import serve
from paddock.cli.status import status
from paddock.cli.tune import tune
from paddock.cli.worker import worker
from paddock.contract.errors import PaddockError

# Libraries read these once, when they are imported.
_LIBRARY_SETTINGS = {
    "GRPC_VERBOSITY": "NONE",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


@click.group(
    commands=[
        serve,
        worker,
        plan,
        pull,
        chat,
        status,
        load,
        unload,
        reload,
        drain,
        restart,
        batch,
        bench,
        tune,
        doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="paddock")
def paddock() -> None:
    """Serves language models on CPU servers."""


def main() -> None:
    gc.set_threshold(50_000, 10, 10)  # or collecting takes a sixth of the imports' time
    for name, value in _LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model's text, on a terminal that is not UTF-8
    try:
        sys.exit(paddock(prog_name="paddock", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (PaddockError, PlacementError) as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, exit_status: int) -> None:
    click.echo(f"paddock: error: {' '.join(message.splitlines())}", err=True)
    sys.exit(exit_status)
