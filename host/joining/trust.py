"""How a host and a controller reach and recognise each other."""

import hmac
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from paddock.contract.errors import PaddockError
from paddock.host.network.keys import read_keys
from paddock.host.network.renewal import Renewing
from paddock.host.settings import JoinSettings

# In the certificate that a join port shows to whoever does not know the secret.
PUBLIC_NAME = "join.paddock.invalid"
# Whoever overhears a handshake can try secrets at leisure.
_SHORTEST_SECRET = 16

# A peer that has vanished sends nothing, so each side pings. They give up after 8 s at most.
OPTIONS = [
    ("grpc.keepalive_time_ms", 3000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.dns_enable_srv_queries", 0),
    ("grpc.service_config_disable_resolution", 1),
    # A new channel must try at once, and not share an old one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
]


@dataclass(frozen=True)
class HostKeys:
    """What a host gets from the secret. Neither the secret nor its authority's key is in it."""

    authority: str  # in PEM, like the certificate and its key
    controller_name: str
    certificate: str
    key: str = field(repr=False)
    countersign_key: bytes = field(repr=False)

    def countersign(self, token: str) -> str:
        """Shows that a controller knows the secret, which an operator's certificate does not."""
        return hmac.digest(self.countersign_key, token.encode(), "sha256").hex()


@dataclass(frozen=True)
class Invitation:
    """All that a host needs in order to join."""

    address: str
    keys: HostKeys
    authorities: str | None = None  # for a Ray node, what is in the controller's --join-ca-file
    resolved: str = ""  # one of the addresses that a name has

    @property
    def target(self) -> str:
        return self.resolved or self.address


def read_secret(settings: JoinSettings) -> str:
    text, file = settings.join_secret, settings.join_secret_file
    if text is not None and file:
        raise PaddockError("there is both a --join-secret and a --join-secret-file; give one")
    if file:
        if len(lines := read_keys(file)) != 1:
            raise PaddockError(f"{file} must hold one line, the secret, and has {len(lines)}")
        text = lines[0]
    if text is None:
        raise PaddockError(
            "joining needs a secret that both sides share: "
            "set PADDOCK_JOIN_SECRET or --join-secret-file"
        )
    if len(text := text.strip()) < _SHORTEST_SECRET:
        raise PaddockError(
            f"the join secret must have at least {_SHORTEST_SECRET} characters; "
            "`openssl rand -hex 16` makes one"
        )
    return text.encode(errors="backslashreplace").decode()


def follow_authorities(settings: JoinSettings) -> Renewing[str] | None:
    if not (file := settings.join_ca_file):
        return None
    return Renewing([file], lambda: _read_authorities(file))


def _read_authorities(file: Path) -> str:
    text = file.read_bytes()
    found = re.findall(rb"(?s)-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", text)
    if len(found) < text.count(b"-----BEGIN CERTIFICATE-----"):
        raise PaddockError(f"{file} holds a PEM certificate that is cut short")
    try:
        authorities = "".join(f"{one.decode('ascii')}\n" for one in found)
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=authorities)
    except (ssl.SSLError, ValueError):
        raise PaddockError(f"{file} holds no PEM certificate") from None
    return authorities


def printable(text: str, most: int = 200) -> str:
    """Another machine's words, made fit for one line of a log."""
    return "".join(one if one.isprintable() else "?" for one in text[:most])
