"""Finds out why a host's call to its controller has failed, which TLS itself does not say."""

import asyncio
import contextlib
import re
import ssl

from paddock.contract.errors import PaddockError
from paddock.host.joining.trust import PUBLIC_NAME, Invitation

_PROBE_SECONDS = 5
_UNREACHED = {
    "Connection refused": "the connection is refused",
    "resolving|DNS|address lookup": "the name is not known",
}
_DISTRUSTED = {
    "certificate has expired|not yet valid": "its certificate is out of date, by this host's clock",
    "CERTIFICATE_VERIFY_FAILED": "--join-ca-file does not vouch for its certificate",
    "Peer name|ostname": "its certificate is for another name",
}
# What OpenSSL, before and after 3.2, makes of an answer that is not TLS.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


async def diagnose(invitation: Invitation, has_authorities: bool, details: str) -> str:
    """Returns the gist of gRPC's `details`. Raises if trying again would not help."""
    if gist := _gist(_UNREACHED, details):
        return gist
    with contextlib.suppress(OSError):  # which a timeout is too
        async with asyncio.timeout(_PROBE_SECONDS):
            await _probe(invitation, has_authorities)
    return _gist(_DISTRUSTED, details) or details[-200:]


def not_a_join_port(invitation: Invitation) -> PaddockError:
    return PaddockError(f"{invitation.address} is not a controller's --join-port")


def _gist(gists: dict[str, str], details: str) -> str | None:
    return next((gist for pattern, gist in gists.items() if re.search(pattern, details)), None)


async def _probe(invitation: Invitation, has_authorities: bool) -> None:
    address, keys = invitation.address, invitation.keys
    try:
        await _fetch_certificate(invitation.target, keys.controller_name, keys.authority)
    except ssl.SSLCertVerificationError:
        if PUBLIC_NAME.encode() in await _fetch_certificate(invitation.target, PUBLIC_NAME, None):
            raise PaddockError(
                f"the controller at {address} refuses this host: the join secrets differ"
            ) from None
        if not has_authorities:
            raise not_a_join_port(invitation) from None
    except ssl.SSLError as error:
        if error.reason in _NOT_TLS:
            raise not_a_join_port(invitation) from None


async def _fetch_certificate(address: str, name: str, authority: str | None) -> bytes:
    """It shows no certificate of its own, and sends nothing but the handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if authority:
        context.load_verify_locations(cadata=authority)
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    host, _, port = address.rpartition(":")
    transport, _ = await asyncio.get_running_loop().create_connection(
        asyncio.Protocol, host.strip("[]"), int(port), ssl=context, server_hostname=name
    )
    try:
        shown = transport.get_extra_info("ssl_object")
        return bytes(shown.getpeercert(binary_form=True)) if shown else b""
    finally:
        transport.abort()
