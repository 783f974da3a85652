"""How the commands that talk to a running server find it."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paddock.cli.options.command import Decorator
from paddock.cli.options.settings import checked_settings
from paddock.controller.setting_sources import Given, from_environment
from paddock.controller.settings import ListenSettings
from paddock.host.network.keys import read_keys, split_terms

if TYPE_CHECKING:
    from paddock.clients.client import Client
    from paddock.clients.connection import Security

_SHARED_WITH_SERVE = ("host", "grpc_port", "api_key", "api_key_file", "admin_key")
_TLS = ("tls", "tls_ca", "tls_cert", "tls_key")
_PEM = click.Path(exists=True, dir_okay=False)

tls_options = [
    click.option("--tls", is_flag=True, help="The server uses TLS."),
    click.option("--tls-ca", type=_PEM, help="Trust this authority. It implies --tls."),
    click.option("--tls-cert", type=_PEM, help="Show the server this certificate."),
    click.option("--tls-key", type=_PEM, help="Its private key. [default: in the same file]"),
]
_OPTIONS = [
    click.option("--host", metavar="ADDRESS", help="The server's. [default: 127.0.0.1]"),
    click.option("--grpc-port", metavar="PORT", help="For gRPC. [default: 50051]"),
    click.option("--api-key", metavar="KEY", help="If the server wants one."),
    click.option("--api-key-file", metavar="FILE", help="Use the first key in this file."),
    *tls_options,
]


@dataclass(frozen=True)
class Connection:
    address: str
    security: "Security"
    # A key from the environment is Paddock's, and must not go to just any server.
    flagged_key: str | None

    def client(self) -> "Client":
        from paddock.clients.client import Client

        return Client(self.address, **self.security)


def with_options(options: list[Any]) -> Decorator:
    return lambda command: functools.reduce(lambda made, add: add(made), reversed(options), command)


def connects(command: Callable[..., None]) -> Any:
    """Gives a command the options, as one `connection`. PADDOCK_* variables apply as to `serve`."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        texts = {name: text for name in _SHARED_WITH_SERVE if (text := given.pop(name, None))}
        found = from_environment(os.environ, lambda _: None)
        found = {name: one for name, one in found.items() if name in _SHARED_WITH_SERVE}
        found |= {name: Given(text, f"--{name.replace('_', '-')}") for name, text in texts.items()}
        settings = checked_settings(found).listen
        key_file = texts.get("api_key_file")
        flagged = texts.get("api_key") or (_first_key(Path(key_file)) if key_file else None)
        tls: Any = {name: given.pop(name) for name in _TLS}
        security: Any = {"api_key": flagged or key_of(settings), **tls}
        security["admin_key"] = next(iter(settings.admin_key), None)
        address = address_of(settings.host, settings.grpc_port)
        command(connection=Connection(address, security, flagged), **given)

    return with_options(_OPTIONS)(run)


def key_of(settings: ListenSettings) -> str | None:
    return settings.api_key[0] if settings.api_key else _first_key(settings.api_key_file)


def _first_key(file: Path | None) -> str | None:
    return next((split_terms(line)[0] for line in read_keys(file)), None) if file else None


def address_of(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host.strip("[]"), host.strip("[]"))
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
