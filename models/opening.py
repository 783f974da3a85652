"""Opens a model by its name, and the draft model that is to guess for it, before any download."""

from collections.abc import Callable

from paddock.contract.errors import PaddockError
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub import download as hub
from paddock.models.files.hub.locate import find_on_disk
from paddock.models.files.small_files import read_json

# Models of one family differ in a few special tokens, which only makes a few guesses wrong.
_LEAST_AGREEMENT = 0.9


Announce = Callable[[str], object]


def preview(
    name: str, revision: str | None, sees: bool, announce: Announce = lambda _: None
) -> Checkpoint:
    """If the weights are still on the hub, it has only their outlines."""
    if path := find_on_disk(name, revision):
        return Checkpoint.open(path, sees=sees)
    path = hub.fetch(name, revision, announce, "small files", sees)
    return Checkpoint.open(path, hub.outline(name, path, sees), sees)


def preview_models(
    name: str,
    revision: str | None,
    draft_name: str | None,
    sees: bool,
    announce: Announce = lambda _: None,
) -> list[Checkpoint]:
    served = preview(name, revision, sees, announce)
    if not draft_name:
        return [served]
    try:
        draft = preview(draft_name, None, False, announce)
        if not draft.generates:
            raise PaddockError(f"{draft_name} cannot generate")
        ours, theirs = _tokens(served), _tokens(draft)
        if len(ours & theirs) < _LEAST_AGREEMENT * len(ours):
            raise PaddockError(f"{draft_name} does not have the served model's tokens")
    except PaddockError as error:
        raise PaddockError(f"--draft-model: {error}") from None
    return [served, draft]


def complete(name: str, model: Checkpoint, announce: Announce = lambda _: None) -> Checkpoint:
    """Fetches the weights of a preview, from its own commit."""
    if not model.content.is_outline:
        return model
    commit, sees = hub.commit_of(model.folder.origin), model.config.sees
    return Checkpoint.open(hub.fetch(name, commit, announce, "weights", sees), sees=sees)


def _tokens(checkpoint: Checkpoint) -> set[str]:
    """Each with its id."""
    model = read_json(checkpoint.folder / "tokenizer.json").get("model")
    listed = model.get("vocab", ()) if isinstance(model, dict) else ()
    return set(map(str, listed.items() if isinstance(listed, dict) else enumerate(listed)))
