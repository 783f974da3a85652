"""Tells whether two hosts have the same model."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from paddock.checkpoint import Checkpoint
from paddock.checkpoint.files import read_json
from paddock.controller.hosts.trust import printable
from paddock.proto import join_pb2 as join

# Hashing a large model whole would take minutes, and training changes every part of a tensor.
_SAMPLE_BYTES = 4096


def identify(name: str, revision: str | None, checkpoint: Checkpoint) -> join.ModelIdentity:
    """The fingerprint does not depend on where the model lies, or on how it is sharded."""
    folder = checkpoint.folder
    config = json.dumps(read_json(folder / "config.json"), sort_keys=True)
    digest = hashlib.sha256(config.encode())
    with contextlib.ExitStack() as stack:
        tensors = dict(checkpoint.tensors.items())
        paths = {tensor.file for tensor in tensors.values()}
        files = {path: stack.enter_context(path.open("rb")).fileno() for path in paths}
        for key, tensor in sorted(tensors.items()):
            digest.update(f"{key} {tensor.format} {tensor.shape}".encode())
            size = min(_SAMPLE_BYTES, tensor.length)
            for start in (0, (tensor.length - size) // 2, tensor.length - size):
                digest.update(os.pread(files[tensor.file], size, tensor.offset + start))
    if (path := Path(name).expanduser()).exists():
        name = str(path.absolute())
    elif folder.parent.name == "snapshots":
        revision = folder.name  # a branch may have moved by the time that a host joins
    return join.ModelIdentity(name=name, revision=revision or "", fingerprint=digest.digest())


def find_difference(served: join.ModelIdentity, offered: join.ModelIdentity) -> str | None:
    if served.fingerprint == offered.fingerprint:
        return None
    return f"the host has {_describe(offered)}, but the controller serves {_describe(served)}"


def _describe(model: join.ModelIdentity) -> str:
    revision = f"revision {model.revision[:12]}, " if model.revision else ""
    return printable(
        f"{model.name[:300]} ({revision}fingerprint {model.fingerprint.hex()[:8]})", 400
    )
