"""A client's TLS files, for the commands that speak HTTP."""

import ssl

from paddock.clients.connection import Security
from paddock.contract.errors import PaddockError, one_line


def ssl_context(security: Security) -> ssl.SSLContext | None:
    """None if the library's own will do."""
    authority, certificate = security.get("tls_ca"), security.get("tls_cert")
    if not (authority or certificate):
        return None
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, security.get("tls_key"))
    except OSError as error:
        raise PaddockError(f"cannot use the TLS files: {one_line(error)}") from None
    return context
