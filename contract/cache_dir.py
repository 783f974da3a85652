"""The folder under --cache-dir that only the server's own user can enter."""

import os
import stat
from pathlib import Path

from paddock.contract.errors import PaddockError

FORMAT_VERSION = 1


def open_private_folder(cache_dir: str) -> int:
    """Returns its descriptor. Whoever could write there could decide what the model says."""
    path = Path(cache_dir, f"kv-v{FORMAT_VERSION}-{os.geteuid()}")
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if (status := os.fstat(descriptor)).st_uid != os.geteuid():
            os.close(descriptor)
            raise PaddockError(f"--cache-dir: {path} belongs to another user")
        if stat.S_IMODE(status.st_mode) & 0o077:  # as Kubernetes's fsGroup leaves it
            os.fchmod(descriptor, 0o700)
    except OSError as error:
        raise PaddockError(f"--cache-dir: cannot use {path}: {error.strerror}") from None
    return descriptor
