"""Who pays for a request: a key's name, its share under load, and its limits."""

import math
import re
import time
from typing import Annotated
from weakref import WeakValueDictionary

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from paddock.contract.errors import RequestError
from paddock.contract.setting_types import Count


class Terms(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Annotated[str, Field(pattern=r"^[\w.@:/-]{1,64}$")] = ""
    share: Annotated[float, Field(ge=1e-3, le=1e3)] = 1
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    models: Annotated[frozenset[str], BeforeValidator(lambda text: text.split(","))] | None = None


class _Bucket:
    """It holds a minute's worth, and may be overdrawn."""

    def __init__(self) -> None:
        self.used, self._since = 0.0, time.monotonic()

    def wait(self, a_minute: int | None) -> float:
        """Seconds until there is room for one more."""
        seconds, self._since = time.monotonic() - self._since, time.monotonic()
        self.used = max(0, self.used - seconds * a_minute / 60) if a_minute else 0
        return (self.used + 1 - a_minute) * 60 / a_minute if a_minute else 0


class Account:
    def __init__(self, terms: Terms | None = None) -> None:
        self.terms = terms or Terms()
        self._requests, self._tokens = _Bucket(), _Bucket()

    @property
    def name(self) -> str:
        return self.terms.name

    def may_use(self, model: str) -> bool:
        return self.terms.models is None or model in self.terms.models

    def admit(self) -> None:
        """Counts a request, or raises if the key is over a limit."""
        for unit, bucket, most in [
            ("requests", self._requests, self.terms.requests_per_minute),
            ("tokens", self._tokens, self.terms.tokens_per_minute),
        ]:
            if (seconds := bucket.wait(most)) > 0:
                cause = f"this key is limited to {most} {unit} a minute"
                raise RequestError(cause, "RESOURCE_EXHAUSTED", retry_after=math.ceil(seconds))
        self._requests.used += 1

    def spend(self, tokens: int) -> None:
        self._tokens.used += tokens


# For a server that knows no callers apart.
ANYONE = Account()


class Accounts:
    """Keys with one name share an account, so that a key can be replaced without a gap."""

    def __init__(self) -> None:
        self._listed: dict[bytes, Account] = {}
        self._others = WeakValueDictionary[bytes, Account]()

    def of(self, identity: bytes) -> Account:
        return self._listed.get(identity) or self._others.setdefault(identity, Account())

    def take_terms(self, texts: dict[bytes, str]) -> None:
        """By each key's digest. What was used so far still counts. Raises ValueError."""
        wanted = {key: _parse(text, place) for place, (key, text) in enumerate(texts.items(), 1)}
        by_owner: dict[str | bytes, Terms] = {}
        for key, terms in wanted.items():
            if by_owner.setdefault(terms.name or key, terms) != terms:
                raise ValueError(f"the keys named {terms.name!r} must have the same limits")
        known = {account.name or key: account for key, account in self._listed.items()}
        for owner, terms in by_owner.items():
            known.setdefault(owner, Account()).terms = terms
        self._listed = {key: known[terms.name or key] for key, terms in wanted.items()}


def _parse(text: str, place: int) -> Terms:
    """An error quotes nothing, since a mistyped line may have its key anywhere."""
    pairs = (word.partition("=") for word in re.sub(r",\s+", ",", text).split())
    try:
        return Terms.model_validate({name.replace("-", "_"): value for name, _, value in pairs})
    except ValidationError as error:
        known = [name.replace("_", "-") for name in Terms.model_fields]
        name = str((first := error.errors()[0])["loc"][0]).replace("_", "-")
        if first["type"] == "extra_forbidden":
            raise ValueError(f"key {place} may be followed only by {'=, '.join(known)}=") from None
        raise ValueError(f"the {name} of key {place} is not valid") from None
