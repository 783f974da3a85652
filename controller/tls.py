"""The server's certificate, checked once and then given to both ports."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import grpc

from paddock.controller.settings import Settings
from paddock.errors import PaddockError


@dataclass(frozen=True)
class Tls:
    http: ssl.SSLContext
    grpc: grpc.ServerCredentials


def load_tls(settings: Settings) -> Tls | None:
    chain, authorities = settings.ssl_certfile, settings.ssl_ca_certs
    if chain is None:
        if settings.ssl_keyfile or authorities:
            raise PaddockError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
        return None
    key = settings.ssl_keyfile or chain
    credentials = grpc.ssl_server_credentials(
        [(key.read_bytes(), chain.read_bytes())],
        authorities.read_bytes() if authorities else None,
        require_client_auth=bool(authorities),
    )
    return Tls(check_certificate(chain, key, authorities), credentials)


def check_certificate(chain: Path, key: Path, authorities: Path | None) -> ssl.SSLContext:
    def refuse_to_ask() -> NoReturn:
        raise PaddockError(f"{key} is encrypted; Paddock needs a key without a passphrase")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(chain, key, refuse_to_ask)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise PaddockError(f"{key} is not the key of the certificate in {chain}") from None
        raise PaddockError(
            f"{chain} must hold a PEM certificate, and {key} its PEM private key"
        ) from None
    if authorities:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(authorities)
        except ssl.SSLError:
            raise PaddockError(f"{authorities} holds no PEM certificate") from None
    return context
