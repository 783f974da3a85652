"""Who may call: keys, client certificates, web pages, and the admin's own key."""

import contextlib
import ipaddress
import secrets
from collections.abc import Mapping
from hashlib import sha256

from paddock.contract.errors import RequestError
from paddock.controller.security.accounts import ANYONE, Account, Accounts
from paddock.controller.settings import ListenSettings
from paddock.host.network.keys import Keys

Headers = Mapping[str, str]  # by names in small letters


class Access:
    def __init__(self, settings: ListenSettings) -> None:
        self.origins = [origin.rstrip("/").lower() for origin in settings.allowed_origins]
        # For the server's own user, who gets it from the admin socket.
        self.own_admin_key = secrets.token_hex(16)
        self._accounts = accounts = Accounts()
        self._keys = Keys(settings.api_key, settings.api_key_file, "--api-key", accounts.take_terms)
        self._admin_keys = Keys((self.own_admin_key, *settings.admin_key), None, "--admin-key")
        self._hosts = set(map(_name_in, (settings.host, *settings.allowed_hosts)))
        # Under TLS no other site's name passes the browser's own check.
        if settings.allow_anonymous or settings.ssl_certfile:
            self._hosts.add("*")

    def identify(self, headers: Headers, certificate: bytes | None) -> tuple[bytes, Account]:
        """Raises for a stranger. The first result tells one key, or certificate, from another."""
        identity = certificate
        if self._keys:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            if (identity := self._keys.find(offered)) is None:
                cause = "the API key is wrong" if any(offered) else "this server needs an API key"
                raise RequestError(cause, "UNAUTHENTICATED")
        return (
            (sha256(identity).digest(), self._accounts.of(identity)) if identity else (b"", ANYONE)
        )

    def check_admin(self, headers: Headers) -> None:
        if self._admin_keys.find([offered := headers.get("x-admin-key", "")]):
            return
        if offered:
            raise RequestError("the admin key is wrong", "PERMISSION_DENIED")
        self.identify(headers, None)
        raise RequestError(
            "this call needs the admin key: make it on the server's host, as its user or as root, "
            "or give both sides an --admin-key",
            "PERMISSION_DENIED",
        )

    def check_site(self, headers: Headers) -> None:
        """A browser lets any page send us a request, but no page has a key."""
        if self._keys:
            return
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        # Whoever owns a name can point it at this host, and then read our replies.
        if host and not self._is_our_name(_name_in(host)):
            raise RequestError(
                f"this server has no API key, and does not answer to the name {host[:100]!r}; "
                "behind a proxy, add that name to --allowed-hosts",
                "PERMISSION_DENIED",
            )
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & {*self.origins}:
            raise RequestError(
                "this server has no API key, and takes no requests from pages of "
                f"{origin[:100]!r}; to allow them, add that to --allowed-origins",
                "PERMISSION_DENIED",
            )

    def _is_our_name(self, name: str) -> bool:
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return f".{name}".endswith(".localhost") or any(
            one in ("*", name) or (one.startswith("*.") and name.endswith(one[1:]))
            for one in self._hosts
        )


def _name_in(host: str) -> str:
    """Without its port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")
