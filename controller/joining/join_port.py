"""The port that hosts join, claimed and checked before anything slow begins."""

import secrets
import socket
from typing import NamedTuple

import grpc

from paddock.contract.errors import PaddockError
from paddock.controller.security.tls import follow_certificate, renewing_credentials
from paddock.controller.settings import ListenSettings
from paddock.host.joining.trust import Invitation, follow_authorities, read_secret
from paddock.host.network.keys import Pair
from paddock.host.network.renewal import Renewing
from paddock.host.network.sockets import address_of, bind
from paddock.host.settings import JoinSettings


class JoinPort(NamedTuple):
    socket: socket.socket
    credentials: grpc.ServerCredentials
    invitation: Invitation
    authorities: Renewing[str] | None  # the operator's, for Ray's nodes
    signing_keys: list[str]  # for the admin calls that replicas hand on


def claim_join_port(
    settings: JoinSettings, listen: ListenSettings, ray_ip: str | None
) -> JoinPort | None:
    """`ray_ip` is this machine's address in the Ray cluster, if there is one."""
    if settings.join_port is None and not ray_ip:
        return None
    if settings.join_port and settings.join_port in (listen.grpc_port, listen.http_port):
        raise PaddockError(f"--join-port needs a port of its own, and not {settings.join_port}")
    # Ray can hand a secret to its nodes, so the operator need not.
    is_ours_to_make = ray_ip and settings.join_secret is None and not settings.join_secret_file
    secret = secrets.token_hex(16) if is_ours_to_make else read_secret(settings)
    if ray_ip and bool(settings.join_certfile) != bool(settings.join_ca_file):
        raise PaddockError("with --ray, give both --join-certfile and --join-ca-file, or neither")
    authorities = follow_authorities(settings) if ray_ip else None
    # Imported late, since most servers have no join port.
    from paddock.host.joining.authority import Authority

    authority = Authority(secret)
    credentials = _credentials(settings, authority.issue_to_controller(), authority.certificate)
    host = settings.join_host or ray_ip or listen.host
    bound = bind(host, settings.join_port or 0, "--join-port")
    if ray_ip and bound.getsockname()[0] in ("0.0.0.0", "::"):
        host = ray_ip
    invitation = Invitation(_address(host, bound), authority.issue_to_host())
    signing_keys = [f"change\n{secret}\n{key}" for key in listen.admin_key or [""]]
    return JoinPort(bound, credentials, invitation, authorities, signing_keys)


def _address(host: str, bound: socket.socket) -> str:
    host, port = host.strip("[]"), address_of(bound).rpartition(":")[2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _credentials(
    settings: JoinSettings, ours: list[Pair], authority: bytes
) -> grpc.ServerCredentials:
    """Whichever certificate we show, a caller must show one from the secret's authority."""
    if not (chain := settings.join_certfile):
        if settings.join_keyfile:
            raise PaddockError("--join-keyfile needs --join-certfile")
        return renewing_credentials(lambda: (ours, authority))
    given = follow_certificate(chain, settings.join_keyfile or chain, None)
    # First, since a host that calls an IP address asks for no name.
    return renewing_credentials(lambda: ([given.current().pair, *ours], authority))
