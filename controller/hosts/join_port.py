"""The port that hosts join, claimed and checked before anything slow begins."""

import secrets
import socket
from typing import NamedTuple

import grpc

from paddock.controller.hosts.trust import Invitation, Secret, read_authorities, read_secret
from paddock.controller.ports import address_of, bind
from paddock.controller.settings import Settings
from paddock.controller.tls import check_certificate
from paddock.errors import PaddockError


class JoinPort(NamedTuple):
    socket: socket.socket
    credentials: grpc.ServerCredentials | None
    invitation: Invitation


def claim_join_port(settings: Settings, ray_ip: str | None) -> JoinPort | None:
    """`ray_ip` is this machine's address in the Ray cluster, if there is one."""
    if settings.join_port is None and not ray_ip:
        if settings.workers == 0:
            raise PaddockError("--workers 0 needs --join-port, so that other hosts can bring some")
        return None
    if settings.join_port and settings.join_port in (settings.grpc_port, settings.http_port):
        raise PaddockError(f"--join-port needs a port of its own, and not {settings.join_port}")
    # Ray can hand a secret to its nodes, so the operator need not.
    is_ours_to_make = ray_ip and settings.join_secret is None and not settings.join_secret_file
    secret = Secret(secrets.token_hex(16)) if is_ours_to_make else read_secret(settings)
    credentials, authorities = _credentials(settings), read_authorities(settings)
    if ray_ip and bool(credentials) != bool(authorities):
        raise PaddockError("with --ray, TLS needs both --join-certfile and --join-ca-file")
    host = settings.join_host or ray_ip or settings.host
    bound = bind(host, settings.join_port or 0, "--join-port")
    if ray_ip and bound.getsockname()[0] in ("0.0.0.0", "::"):
        host = ray_ip
    return JoinPort(bound, credentials, Invitation(_address(host, bound), secret, authorities))


def _address(host: str, bound: socket.socket) -> str:
    host, port = host.strip("[]"), address_of(bound).rpartition(":")[2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (chain := settings.join_certfile):
        if settings.join_keyfile:
            raise PaddockError("--join-keyfile needs --join-certfile")
        return None
    key = settings.join_keyfile or chain
    check_certificate(chain, key, None)
    return grpc.ssl_server_credentials([(key.read_bytes(), chain.read_bytes())])
