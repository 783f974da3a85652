"""How a host, and each of its workers, calls the controller."""

from typing import Any

import grpc

from paddock.contract.supervision import Dial
from paddock.host.joining.trust import OPTIONS, Invitation, follow_authorities
from paddock.host.settings import JoinSettings


class Dialer:
    def __init__(self, settings: JoinSettings, invitation: Invitation) -> None:
        self._invitation = invitation
        self._file = follow_authorities(settings)
        self._handed = invitation.authorities

    @property
    def authorities(self) -> str | None:
        """The operator's. Without any, the controller's certificate comes from the secret."""
        return self._file.current() if self._file else self._handed

    def renew(self, authorities: str) -> None:
        """A Ray node has no file to follow, so its controller keeps it up to date."""
        if self._handed and authorities:
            self._handed = authorities

    def open_channel(self) -> grpc.aio.Channel:
        target, options, tls = self._route()
        credentials = grpc.ssl_channel_credentials(*(pem.encode() for pem in tls))
        return grpc.aio.secure_channel(target, credentials, options)

    def dial(self, token: str) -> Dial:
        target, options, tls = self._route()
        return Dial(target, token, options, tls, self._invitation.keys.countersign(token))

    def _route(self) -> tuple[str, list[tuple[str, Any]], tuple[str, str, str]]:
        keys, authorities = self._invitation.keys, self.authorities
        # The secret's certificate has one name, whatever address or relay leads to it.
        name = self._invitation.address if authorities else keys.controller_name
        tls = authorities or keys.authority, keys.key, keys.certificate
        return (
            f"dns:///{self._invitation.target}",
            [*OPTIONS, ("grpc.default_authority", name)],
            tls,
        )
