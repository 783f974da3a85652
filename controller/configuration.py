"""Where a server's settings come from, so that it can read them again, and for further models."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from paddock.contract.engine_config import EngineConfig
from paddock.controller import setting_sources as sources
from paddock.controller.setting_sources import BadSetting, Given, to_settings
from paddock.controller.settings import Settings

# These name or describe one model, so no other takes them over.
_OF_ONE_MODEL = "model", "served_model_name", "revision", "draft_model", "share"


class Listed(NamedTuple):
    settings: Settings
    has_own_length: bool = True  # or else --max-model-len is the server's, and only a ceiling

    def engine_for(self, context: int) -> EngineConfig:
        """`context` is the model's."""
        engine = self.settings.engine
        is_too_long = not self.has_own_length and engine.max_model_len > context
        return replace(engine, max_model_len=context) if is_too_long else engine


@dataclass(frozen=True)
class Configuration:
    file: Path | None
    stored: sources.FileSettings  # in it
    overrides: Mapping[str, Given]  # from variables and flags
    names: Sequence[str] = ()  # of models, which take the place of the file's

    @classmethod
    def of(cls, file: Path | None, overrides: Mapping[str, Given], names: Sequence[str]) -> Self:
        stored = sources.from_file(file) if file else sources.FileSettings({}, [])
        return cls(file, stored, overrides, names)

    def again(self) -> tuple[Self, list[str]]:
        """With the file as it is now. The whole server's settings stay; it names any changed."""
        assert self.file is not None
        old, (shared, models) = self.stored.shared, sources.from_file(self.file)
        fixed = {name for name in old.keys() | shared.keys() if not sources.is_of_a_model(name)}
        texts = [{name: one.text for name, one in each.items()} for each in (old, shared)]
        changed = [
            name
            for name in fixed - self.overrides.keys()
            if texts[0].get(name) != texts[1].get(name)
        ]
        shared = {name: one for name, one in shared.items() if name not in fixed}
        shared |= {name: one for name, one in old.items() if name in fixed}
        (made := replace(self, stored=sources.FileSettings(shared, models))).read()
        return made, sorted(name.replace("_", "-") for name in changed)

    def shared(self) -> dict[str, Given]:
        return self._read().shared

    def read(self) -> tuple[Settings, list[Listed]]:
        """The server's own, and each model's."""
        shared, entries = self._read()
        whole = to_settings(shared)
        if not entries:
            return whole, [Listed(whole)] if whole.models.model else []
        for name in shared.keys() & _OF_ONE_MODEL if len(entries) > 1 else ():
            raise BadSetting(
                f"{shared[name].source} is for one model, and there are several; give it to one of "
                "them, under `models:` in a settings file"
            )
        listed = [Listed(to_settings(shared | one), "max_model_len" in one) for one in entries]
        [(name, count)] = Counter(one.settings.name for one in listed).most_common(1)
        if count > 1:
            raise BadSetting(f"two models are called {name!r}; give each a `name` of its own")
        if sum(one.settings.models.share or 0 for one in listed) > 1 + 1e-9:
            raise BadSetting("the models' shares add up to more than 1")
        return whole, listed

    def for_another(self, texts: Mapping[str, str]) -> Listed:
        """`texts` are a model's own settings, by the keys of a file."""
        own = {
            sources.model_setting(key, "the request"): Given(text, key)
            for key, text in texts.items()
        }
        inherited = {name: one for name, one in self.shared().items() if name not in _OF_ONE_MODEL}
        return Listed(to_settings(inherited | own), "max_model_len" in own)

    def _read(self) -> sources.FileSettings:
        shared, entries = self.stored
        shared = shared | dict(self.overrides)
        if len(self.names) > 1:
            shared.pop("model", None)
            return sources.FileSettings(shared, [{"model": Given(n, "MODEL")} for n in self.names])
        shared |= {"model": Given(self.names[0], "MODEL")} if self.names else {}
        return sources.FileSettings(shared, [] if "model" in shared else entries)
