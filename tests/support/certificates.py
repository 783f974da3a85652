"""Certificate files, replaced in the ways that real tools replace them."""

import itertools
import os

_VERSIONS = itertools.count()


def files_of(authority, name="127.0.0.1"):
    issued = authority.issue_cert(name)
    return {
        "tls.crt": issued.cert_chain_pems[0].bytes(),
        "tls.key": issued.private_key_pem.bytes(),
        "ca.crt": authority.cert_pem.bytes(),
    }


def _point(link, target):
    (new := link.with_name("..new")).symlink_to(target)
    new.replace(link)


def in_place(folder, files):
    """With the same time as before, as `cp -p` may leave it."""
    for name, data in files.items():
        (folder / name).write_bytes(data)
        os.utime(folder / name, (0, 0))


def as_kubernetes(folder, files):
    """Each file is a link through ..data, and that one link is moved."""
    (version := folder / f"..{next(_VERSIONS)}").mkdir()
    in_place(version, files)
    _point(folder / "..data", version.name)
    for name in files:
        _point(folder / name, f"..data/{name}")


def as_certbot(folder, files):
    """Each file is a link into an archive, and they are moved one by one."""
    (folder / "archive").mkdir(exist_ok=True)
    for name, data in files.items():
        target = f"archive/{next(_VERSIONS)}-{name}"
        (folder / target).write_bytes(data)
        _point(folder / name, target)
