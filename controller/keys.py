"""API keys. Only their digests are kept, and no message ever holds one."""

import hmac
import logging
import time
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path

from paddock.checkpoint.files import read_text
from paddock.errors import PaddockError, RequestError

_log = logging.getLogger("paddock")

_REREAD_SECONDS = 1.0


class Keys:
    def __init__(self, given: Iterable[str], file: Path | None) -> None:
        self._given = _digests(given, "--api-key")
        self._file = file
        self._stored = _digests(read_keys(file), str(file)) if file else []
        self._read_at = time.monotonic()
        self._problem = ""
        if file and not self._stored:
            raise PaddockError(f"{file} holds no key")

    def check(self, headers: Mapping[str, str]) -> None:
        """Takes OpenAI's header or Anthropic's, by its name in small letters."""
        if not (self._given or self._file):
            return
        if self._file and time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._reread(self._file)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        matches = [
            hmac.compare_digest(_digest(one.strip()), known)
            for one in offered
            for known in (*self._given, *self._stored)
        ]
        if not any(matches):
            cause = "the API key is wrong" if any(offered) else "this server needs an API key"
            raise RequestError(cause, "UNAUTHENTICATED")

    def _reread(self, file: Path) -> None:
        """An emptied file revokes its keys. One that cannot be read is probably being replaced."""
        self._read_at = time.monotonic()
        try:
            self._stored, self._problem = _digests(read_keys(file), str(file)), ""
        except PaddockError as error:
            if str(error) != self._problem:
                _log.warning("keeping the old API keys: %s", error)
            self._problem = str(error)


def read_keys(file: Path) -> list[str]:
    lines = (line.strip("\ufeff \t\xa0") for line in read_text(file).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _digests(keys: Iterable[str], source: str) -> list[bytes]:
    keys = list(keys)
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise PaddockError(f"{source} has a key that is not printable ASCII, so no header fits it")
    return list(map(_digest, keys))


def _digest(key: str) -> bytes:
    return sha256(key.encode()).digest()
