"""Opens the LoRA adapters that settings name, and finds the model that each goes on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from paddock.contract.errors import PaddockError
from paddock.controller.configuration import Listed
from paddock.models.adapters.locating import base_of, open_adapter, open_if_adapter
from paddock.models.opening import Announce


def open_adapters(listed: Listed, announce: Announce) -> Listed:
    """If its model is an adapter, that becomes its base."""
    settings, names = listed.settings, listed.settings.models
    adapters = {name: open_adapter(path, announce) for name, path in names.lora_modules}
    if settings.name in adapters:
        raise PaddockError(f"a model and an adapter are both called {settings.name!r}")
    if own := open_if_adapter(names.model, names.revision, announce):
        adapters[settings.name] = own
        base, revision = (names.base_model, None) if names.base_model else base_of(own)
        names = replace(names, model=base, revision=revision)
    elif names.base_model:
        raise PaddockError(f"--base-model is for an adapter, and {names.model} is not one")
    settings = replace(
        settings,
        models=replace(names, lora_modules=(), base_model=None),
        requests=replace(settings.requests, served_model_name=settings.name),
    )
    return listed._replace(settings=settings, adapters=adapters)


def find_base(listed: Listed, among: Iterable[Listed]) -> Listed | None:
    """For an adapter that has no settings of its own, a model whose workers it can share."""
    if not is_bare_adapter(listed):
        return None
    base = listed.settings.models.model
    plain = [one for one in among if one.settings.name not in one.adapters]
    found = [one for one in plain if one.settings.name == base]
    found += [one for one in plain if _place(one.settings.models.model) == _place(base)]
    return next(iter(found), None)


def is_bare_adapter(listed: Listed) -> bool:
    is_bare = listed.own <= {"model", "served_model_name", "base_model", "revision"}
    return is_bare and listed.settings.name in listed.adapters


def open_together(listed: Sequence[Listed], announce: Announce) -> list[Listed]:
    opened = [open_adapters(one, announce) for one in listed]
    names = Counter(name for one in opened for name in {one.settings.name, *one.adapters})
    if twice := [name for name, count in names.items() if count > 1]:
        raise PaddockError(f"two models or adapters are called {twice[0]!r}")
    kept = {one.settings.name: one for one in opened}
    for one in opened:
        if base := find_base(one, kept.values()):
            del kept[one.settings.name]
            kept[base.settings.name] = base._replace(adapters={**base.adapters, **one.adapters})
    return list(kept.values())


def _place(model: str) -> Path:
    return Path(model).expanduser().resolve()
