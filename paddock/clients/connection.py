"""A client's channel to one controller: its keys, and its errors."""

import os
from pathlib import Path
from typing import Any, TypedDict

import grpc

from paddock.contract.errors import PaddockError, RequestError
from paddock.controller.security import admin_key
from paddock.proto.inference_pb2_grpc import AdminServiceStub, InferenceServiceStub

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
# Where there is another to turn to, a controller that is frozen or cut off is given up in 8 s.
_IMPATIENT = [
    ("grpc.keepalive_time_ms", 3000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 5000),  # which is how long connecting may take
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]


class Security(TypedDict, total=False):
    """Any of the PEM files turns TLS on. `tls` alone trusts the public authorities."""

    api_key: str | None
    admin_key: str | None  # the server's own user needs none, on its host
    tls: bool
    tls_ca: str | os.PathLike[str] | None
    tls_cert: str | os.PathLike[str] | None
    tls_key: str | os.PathLike[str] | None


class Connection:
    def __init__(self, address: str, library: Any, security: Security, is_impatient: bool) -> None:
        if unknown := security.keys() - Security.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        self._address, key = address, security.get("api_key")
        self._admin_key = security.get("admin_key")
        for kind, one in [("API", key), ("admin", self._admin_key)]:
            if one and not (one.isascii() and one.isprintable()):
                raise PaddockError(f"the {kind} key is not printable ASCII")
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        ca, cert = _read(security.get("tls_ca")), _read(security.get("tls_cert"))
        private = _read(security.get("tls_key")) or cert
        if private and not cert:
            raise PaddockError("a client's private key needs its certificate too")
        options = _OPTIONS + _IMPATIENT * is_impatient
        if security.get("tls") or ca or cert:
            credentials = grpc.ssl_channel_credentials(ca, private, cert)
            self.channel = library.secure_channel(address, credentials, options)
        else:
            self.channel = library.insecure_channel(address, options)
        self._stubs = InferenceServiceStub(self.channel), AdminServiceStub(self.channel)

    def is_admin(self, method: str) -> bool:
        return hasattr(self._stubs[1], method)

    def find_admin_key(self) -> str:
        """It may ask the server's own socket."""
        return self._admin_key or admin_key.ask_for(self._address) or ""

    def call(self, method: str, request: Any, timeout: float | None, key: str | None = None) -> Any:
        """`key` is for an admin call."""
        metadata = self._metadata if key is None else (*self._metadata, ("x-admin-key", key))
        stub = self._stubs[self.is_admin(method)]
        return getattr(stub, method)(request, timeout=timeout, metadata=metadata)

    def translate(self, error: grpc.RpcError) -> RequestError:
        message = error.details() or error.code().name
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            message = f"the server at {self._address} is unavailable: {_why_not(message)}"
        trailers: Any = error.trailing_metadata() or ()
        hints = [int(one) // 1000 for key, one in trailers if key == "grpc-retry-pushback-ms"]
        return RequestError(message, error.code().name, None, *hints[:1])


def _read(path: str | os.PathLike[str] | None) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise PaddockError(f"cannot read {path}: {error.strerror}") from None


def _why_not(message: str) -> str:
    if not message.startswith("failed to connect"):
        return message
    cause = message.rpartition("last error: ")[2]
    if any(sign in cause.lower() for sign in ("ssl", "tls", "handshak", "certificate")):
        return f"TLS failed ({cause})"
    if any(sign in cause.lower() for sign in ("socket closed", "reset by peer", "end of")):
        return "it hung up; does it want TLS, or a client certificate?"
    return "nothing answers there; is `paddock serve` running?"
