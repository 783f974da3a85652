"""`paddock serve`"""

from typing import Any

import click

from paddock.cli.options.settings import checked_models, configure, takes_settings


@takes_settings
@click.command()
@click.argument("names", metavar="MODEL...", nargs=-1)
def serve(names: tuple[str, ...], **flags: Any) -> None:
    """Serve each MODEL, a Hugging Face name, a folder or a GGUF file, over gRPC and HTTP."""
    from paddock.cli.displays.logs import JsonOnlooker
    from paddock.cli.displays.startup import StartupDisplay
    from paddock.controller import server

    settings, listed = checked_models(configuration := configure(flags, names))
    if not listed:
        raise click.UsageError("Missing argument 'MODEL'.")
    with JsonOnlooker() if settings.service.log_format == "json" else StartupDisplay() as onlooker:
        server.serve(configuration, settings, listed, onlooker)
