"""Names for full KV blocks. The controller and its workers must compute the same ones."""

from array import array
from collections.abc import Sequence
from hashlib import sha256


def extend_hashes(
    hashes: list[bytes], tokens: Sequence[int], block_size: int, salt: bytes = b""
) -> None:
    """Appends a name for each full block of `tokens` that `hashes` does not cover yet.

    A name covers its block and all before it. A collision would give one user another's context,
    hence a cryptographic hash.
    """
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        parent = hashes[-1] if hashes else sha256(b"salt" + salt).digest()
        hashes.append(sha256(parent + array("I", tokens[start : start + block_size])).digest())
