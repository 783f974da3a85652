"""How a server's own user gets its admin key: from a socket, where the kernel says who is asking.

The socket is abstract, so it leaves no file behind and needs no folder that can be written. No
proxy forwards it, and its name is the address of the server's gRPC port.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

from paddock.limits.local_peers import is_own_user

_log = logging.getLogger("paddock")

_SECONDS = 5


@contextlib.contextmanager
def handing_out(key: str, host: str, port: int) -> Iterator[None]:
    """On the running event loop. `host` and `port` are those that the gRPC port is bound to."""

    def answer() -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as peer:
            if is_own_user(peer):
                peer.send(key.encode())

    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        try:
            listener.bind(_name(host, port))
            listener.listen()
            loop.add_reader(listener.fileno(), answer)
        except OSError as error:
            _log.warning("admin calls will need --admin-key: its socket: %s", error.strerror)
        try:
            yield
        finally:
            loop.remove_reader(listener.fileno())


def ask_for(address: str) -> str | None:
    """The key of the server at this address, if it is on this host and knows us."""
    host, _, port = address.rpartition("/")[2].rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    # Another host's server must never be sent the key of ours.
    if not all(_is_here(family, str(place[0])) for family, *_, place in found):
        return None
    for bound in (*(str(place[0]) for *_, place in found), "0.0.0.0", "::"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as asking:
            asking.settimeout(_SECONDS)
            asking.connect(_name(bound, int(found[0][4][1])))
            return key.decode() if (key := asking.recv(256)).isalnum() else None
    return None


def _is_here(family: int, ip: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        probe.bind((ip, 0))
        return True
    return ip == "::1"  # which `localhost` names even where IPv6 is off


def _name(host: str, port: int) -> str:
    return f"\0paddock-admin {host} {port}"
