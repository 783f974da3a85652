"""`paddock worker`"""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

import click

from paddock.cli.options.settings import checked_settings, gather, takes_settings
from paddock.controller.settings import JOINING_ONLY, JOINING_SHARED


@partial(takes_settings, names=(*JOINING_ONLY, *JOINING_SHARED))
@click.command()
@click.argument("names", metavar="[MODEL]...", nargs=-1)
def worker(names: tuple[str, ...], **flags: Any) -> None:
    """Bring this host's cores to the controllers at --join.

    It fetches their models, but for those of which a MODEL names this host's copy.
    """
    from paddock.cli.displays.logs import JsonOnlooker, TextFormat, start_logging
    from paddock.host.joining import joiner
    from paddock.host.joining.authority import Authority
    from paddock.host.joining.trust import Invitation, read_secret

    settings = checked_settings(gather(flags, *names[:1]))
    if not (addresses := settings.joining.join):
        raise click.UsageError("Missing option '--join'.")
    with contextlib.ExitStack() as stack:
        if settings.service.log_format == "json":
            stack.enter_context(JsonOnlooker())
        else:
            start_logging(TextFormat())
        keys = Authority(read_secret(settings.joining)).issue_to_host()
        own = replace(settings.for_joiner(), copies=names[1:])
        joiner.run(own, lambda: [Invitation(address, keys) for address in addresses])
