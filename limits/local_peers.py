"""Who is at the other end of an abstract socket, which anyone on the host can bind or call."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")


def is_own_user(peer: socket.socket) -> bool:
    """Or root. A process in another container of the pod has no pid here, and is neither."""
    found = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(found)
    return bool(pid) and user in (0, os.geteuid())
