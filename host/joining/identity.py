"""Tells whether two hosts have the same model."""

from pathlib import Path

from paddock.host.joining.trust import printable
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub.download import commit_of
from paddock.proto import join_pb2 as join


def identify(name: str, revision: str | None, checkpoint: Checkpoint) -> join.ModelIdentity:
    """The digest does not depend on where the model lies, or on how it is sharded."""
    if (path := Path(name).expanduser()).exists():
        name = str(path.absolute())
    else:  # a branch may have moved by the time that a host joins
        revision = commit_of(checkpoint.folder.origin) or revision
    identity = join.ModelIdentity(name=name, revision=revision or "", digest=checkpoint.digest)
    if checkpoint.content.is_outline:
        identity.files_digest = checkpoint.content.files_digest()
    return identity


def find_difference(
    served: join.ModelIdentity, name: str, revision: str | None, own: Checkpoint
) -> str | None:
    """A controller without the weights knows only their commit, and the hashes of their files."""
    offered = identify(name, revision, own)
    if served.digest:
        is_same, hint = served.digest == offered.digest, ""
    else:
        is_same = (served.name, served.revision) == (offered.name, offered.revision)
        is_same = is_same or served.files_digest == own.content.files_digest()
        hint = "; if the copy is only sharded otherwise, run `paddock pull` on the controller"
    if is_same:
        return None
    return f"the host has {_describe(offered)}, but the controller serves {_describe(served)}{hint}"


def _describe(model: join.ModelIdentity) -> str:
    facts = {"revision": model.revision, "digest": model.digest}
    known = ", ".join(f"{name} {value[:12]}" for name, value in facts.items() if value)
    return printable(f"{model.name[:300]} ({known})", 400)
