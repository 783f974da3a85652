"""Images and embeddings as a worker gets them: contents named by digest, and their places."""

import itertools
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddock.contract.errors import RequestError
from paddock.contract.requests import Content, Insert

# Every block size is a multiple of this, so prompts that start with the same rows share blocks.
_ROWS_PER_CONTENT = 16


class FilledPrompt(NamedTuple):
    tokens: list[int]
    inserts: Sequence[Insert] = ()
    contents: Sequence[Content] = ()


def image_content(file: bytes, longest_edge: int) -> Content:
    digest = sha256(f"image {longest_edge} ".encode())
    digest.update(file)
    return Content(digest.digest(), file, longest_edge)


def with_images(
    tokens: list[int],
    placeholder: int,
    images: Sequence[Content],
    tiles: Sequence[Sequence[tuple[int, int]]],
) -> FilledPrompt:
    """Each image takes a run of placeholders for each of its tiles."""
    places, position = [], 0
    for token, run in itertools.groupby(tokens):
        count = sum(1 for _ in run)
        places += [(position, count)] if token == placeholder else []
        position += count
    parts = [
        (image.digest, part, columns, columns * rows)
        for image, own in zip(images, tiles, strict=True)
        for part, (columns, rows) in enumerate(own)
    ]
    if [part[-1] for part in parts] != [count for _, count in places]:
        raise RequestError("the model's tokenizer does not keep an image's tokens whole")
    inserts = [
        Insert(position, count, digest, part, columns)
        for (position, count), (digest, part, columns, _) in zip(places, parts, strict=True)
    ]
    return FilledPrompt(tokens, inserts, images)


def from_embeddings(rows: NDArray[np.float32]) -> FilledPrompt:
    inserts, contents = [], []
    for start in range(0, len(rows), _ROWS_PER_CONTENT):
        part = rows[start : start + _ROWS_PER_CONTENT]
        data = part.astype("<f4").tobytes()
        contents.append(Content(digest=sha256(b"rows" + data).digest(), data=data))
        inserts.append(Insert(position=start, tokens=len(part), digest=contents[-1].digest))
    return FilledPrompt([0] * len(rows), inserts, contents)
