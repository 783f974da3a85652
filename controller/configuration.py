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
from paddock.models.adapters.adapter import Adapter
from paddock.models.adapters.targets import Targets
from paddock.models.model import Model

# These name or describe one model, so no other takes them over.
_OF_ONE_MODEL = (
    *("model", "served_model_name", "revision", "draft_model", "share"),
    *("lora_modules", "base_model"),
)
_USUAL_RANK = 16


class Listed(NamedTuple):
    settings: Settings
    own: frozenset[str]  # the settings that it does not just share with the server
    # Once they are opened. One that has the model's own name is on it for every request.
    adapters: Mapping[str, Adapter] = {}

    def engine_for(self, model: Model) -> EngineConfig:
        """It refuses an adapter that does not fit. The server's --max-model-len is a ceiling."""
        engine = self.settings.engine
        if "max_model_len" not in self.own:
            engine = replace(engine, max_model_len=min(engine.max_model_len, model.context_length))
        rank = engine.max_lora_rank or _USUAL_RANK * (engine.enable_lora and not self.adapters)
        if not (rank or self.adapters):
            return engine
        targets = Targets(model, model.graph)
        sizes = map(targets.size_of, self.adapters.values())
        return replace(engine, adapter_size=max([1, targets.size_at(rank), *sizes]))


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
            sole = Listed(whole, frozenset(["max_model_len"]))
            return whole, [sole] if whole.models.model else []
        for name in shared.keys() & _OF_ONE_MODEL if len(entries) > 1 else ():
            raise BadSetting(
                f"{shared[name].source} is for one model, and there are several; give it to one of "
                "them, under `models:` in a settings file"
            )
        listed = [Listed(to_settings(shared | one), frozenset(one)) for one in entries]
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
        return Listed(to_settings(inherited | own), frozenset(own))

    def _read(self) -> sources.FileSettings:
        shared, entries = self.stored
        shared = shared | dict(self.overrides)
        if len(self.names) > 1:
            shared.pop("model", None)
            return sources.FileSettings(shared, [{"model": Given(n, "MODEL")} for n in self.names])
        shared |= {"model": Given(self.names[0], "MODEL")} if self.names else {}
        return sources.FileSettings(shared, [] if "model" in shared else entries)
