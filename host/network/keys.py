"""API keys and admin keys. Only their digests are kept, and no message ever holds one."""

import hmac
import logging
import re
import time
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from paddock.contract.errors import PaddockError
from paddock.models.files.small_files import read_text

_log = logging.getLogger("paddock")

_REREAD_SECONDS = 1.0


class Pair(NamedTuple):
    """In PEM."""

    key: bytes
    chain: bytes


class Keys:
    def __init__(
        self,
        given: Iterable[str],
        file: Path | None,
        flag: str,
        take_terms: Callable[[dict[bytes, str]], None] = lambda _: None,
    ) -> None:
        """`take_terms` gets what follows each key of the file, and may refuse the file."""
        self._given = _digests(given, flag)
        self._file, self._take_terms = file, take_terms
        self._stored = self._read(file) if file else []
        self._read_at = time.monotonic()
        self._problem = ""
        if file and not self._stored:
            raise PaddockError(f"{file} holds no key")

    def __bool__(self) -> bool:
        return bool(self._given or self._file)

    def find(self, offered: Sequence[str]) -> bytes | None:
        """The digest of the first of these that is a key."""
        if self._file and time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._reread(self._file)
        matches = [
            known
            for one in map(_digest, map(str.strip, offered))
            for known in (*self._given, *self._stored)
            if hmac.compare_digest(one, known)
        ]
        return matches[0] if matches else None

    def _read(self, file: Path) -> list[bytes]:
        lines = list(map(split_terms, read_keys(file)))
        digests = _digests((key for key, _ in lines), str(file))
        try:
            self._take_terms(dict(zip(digests, (terms for _, terms in lines), strict=True)))
        except ValueError as error:
            raise PaddockError(f"{file}: {error}") from None
        return digests

    def _reread(self, file: Path) -> None:
        """An emptied file revokes its keys. One that cannot be read is probably being replaced."""
        self._read_at = time.monotonic()
        try:
            self._stored, self._problem = self._read(file), ""
        except PaddockError as error:
            if str(error) != self._problem:
                _log.warning("keeping the old keys: %s", error)
            self._problem = str(error)


def read_keys(file: Path) -> list[str]:
    lines = (
        without_comment(line.lstrip("\ufeff")).strip() for line in read_text(file).splitlines()
    )
    return list(filter(None, lines))


def split_terms(line: str) -> tuple[str, str]:
    """A key may be followed by words such as name=alice."""
    key, *terms = re.split(r"\s+(?=[a-z_-]+=)", line, maxsplit=1)
    return key, "".join(terms)


def without_comment(line: str) -> str:
    """As in a shell, a # within a word is part of it."""
    return re.sub(r"(^|\s)#.*", "", line)


def _digests(keys: Iterable[str], source: str) -> list[bytes]:
    keys = list(keys)
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise PaddockError(f"{source} has a key that is not printable ASCII, so no header fits it")
    return list(map(_digest, keys))


def _digest(key: str) -> bytes:
    return sha256(key.encode()).digest()
