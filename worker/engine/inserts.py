"""Finds the rows for a prompt's inserts: embeddings as they came, and images once encoded."""

import concurrent.futures
import time
from collections import OrderedDict, defaultdict
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np

from paddock.contract.errors import RequestError
from paddock.contract.requests import Content, Insert
from paddock.models.images.cutting import cut
from paddock.models.images.tiling import Tile
from paddock.worker.backends.interface import Floats
from paddock.worker.engine.helper_threads import leave_the_engines_core
from paddock.worker.engine.sequence import Sequence
from paddock.worker.engine.vision import Vision

# Like a block's name, an image's and a tile's start from the request's namespace.
_Name = tuple[bytes, bytes]


@dataclass
class _Pending:
    """One that sequences are waiting for."""

    file: bytes
    longest_edge: int
    waiting: list[Sequence] = field(default_factory=list)
    parts: list[Floats] = field(default_factory=list)


class Inserts:
    """A sequence waits here, outside the batch, until it has all its rows. It then keeps them.

    Tiles are cached by their pixels, and an image is remembered as the names of its tiles.
    """

    def __init__(self, width: int, vision: Vision | None) -> None:
        self.waiting: dict[Sequence, int] = {}  # with the number of images that each lacks
        self._width = width
        self._vision = vision
        self._embeddings = WeakValueDictionary[bytes, Floats]()
        self._images: dict[_Name, _Pending] = {}
        self._tile_names = OrderedDict[_Name, list[bytes]]()
        self._encoded = OrderedDict[_Name, Floats]()
        self._encoded_tokens = self._encoded_width = 0
        # Those that have left the cache, and that sequences still hold.
        self._evicted = WeakValueDictionary[int, Floats]()
        # One image at a time has its pixels in memory.
        self._cut: tuple[_Name, concurrent.futures.Future[list[tuple[bytes, Tile]]]] | None = None
        self._encoding: tuple[_Name, Generator[None, None, Floats]] | None = None
        self._finished: list[tuple[Sequence, RequestError | None]] = []
        # Streams flow while a file is decoded and scaled.
        self._cutter = concurrent.futures.ThreadPoolExecutor(1, "images")

    def cached_bytes(self) -> int:
        return 4 * self._encoded_width * self._encoded_tokens

    def add(self, sequence: Sequence, contents: Mapping[bytes, Content]) -> bool:
        """Returns whether it has all its rows already. Raises ValueError if they cannot fit."""
        lacking, end, by_digest = {}, 0, defaultdict[bytes, list[Insert]](list)
        for insert in sequence.request.inserts:
            if insert.position < end or insert.digest not in contents:
                raise ValueError("an insert is out of order, or has no content")
            if (end := insert.position + insert.tokens) > sequence.prompt_length:
                raise ValueError("an insert runs past the prompt")
            if insert.tokens % (insert.columns or 1):
                raise ValueError("a picture is not a whole grid")
            by_digest[insert.digest].append(insert)
        for digest, inserts in by_digest.items():
            content, name = contents[digest], (sequence.request.namespace, digest)
            if not content.longest_edge:
                _fill(sequence, inserts, [self._rows_of(content)])
            elif self._vision is None:
                raise ValueError("this model cannot see images")
            elif parts := self._recall(name):
                _fill(sequence, inserts, parts)
            else:
                lacking[name] = content
        for name, content in lacking.items():
            if name not in self._images:
                self._images[name] = _Pending(content.data, content.longest_edge)
            self._images[name].waiting.append(sequence)
            self.waiting[sequence] = len(lacking)
        return not lacking

    def remove(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        for name, image in list(self._images.items()):
            if sequence in image.waiting:
                image.waiting.remove(sequence)
            if not image.waiting:
                del self._images[name]
        if not self._images:
            self._encoding = None

    def work(self, seconds: float, may_wait: bool) -> list[tuple[Sequence, RequestError | None]]:
        """Encodes for about so long. Returns the sequences that are ready, or at fault and why.

        They count as waiting until they are removed.
        """
        deadline = time.perf_counter() + seconds
        while self._images and not self._finished:
            if self._encoding:
                self._encode_piece(*self._encoding)
            elif not self._start_tile(seconds if may_wait else 0):
                break
            if time.perf_counter() >= deadline:
                break
        finished, self._finished = self._finished, []
        return finished

    def _rows_of(self, content: Content) -> Floats:
        if (rows := self._embeddings.get(content.digest)) is None:
            rows = np.frombuffer(content.data, "<f4").reshape(-1, self._width)
            self._embeddings[content.digest] = rows
        return rows

    def _recall(self, image: _Name) -> list[Floats]:
        """All its tiles, or none."""
        names = [(image[0], tile) for tile in self._tile_names.get(image, ())]
        if not names or not all(name in self._encoded for name in names):
            return []
        self._tile_names.move_to_end(image)
        for name in names:
            self._encoded.move_to_end(name)
        return [self._encoded[name] for name in names]

    def _start_tile(self, patience: float) -> bool:
        """For the oldest of the most urgent images. False if its file is still being read."""
        assert self._vision is not None
        name, image = min(
            self._images.items(), key=lambda item: min(one.priority for one in item[1].waiting)
        )
        if self._cut and self._cut[0] != name:
            if not concurrent.futures.wait([self._cut[1]], patience).done:
                return False
            self._cut = None
        if self._cut is None:
            self._cut = name, self._cutter.submit(_cut, self._vision, image)
        try:
            tiles = self._cut[1].result(patience)
        except TimeoutError:
            return False
        except RequestError as error:
            self._cut = None
            self._finished += [(one, _naming(error, name[1], one)) for one in image.waiting]
            return True
        for digest, tile in tiles[len(image.parts) :]:
            if (name[0], digest) not in self._encoded:
                self._encoding = (
                    (name[0], digest),
                    self._vision.encode(tile, image.waiting[0].adapter),
                )
                return True
            self._encoded.move_to_end((name[0], digest))
            image.parts.append(self._encoded[name[0], digest])
        self._tile_names[name], self._cut = [digest for digest, _ in tiles], None
        while len(self._tile_names) > len(self._encoded):
            self._tile_names.popitem(last=False)
        self._hand_out(name[1], self._images.pop(name))
        return True

    def _encode_piece(self, name: _Name, pieces: Generator[None, None, Floats]) -> None:
        assert self._vision is not None
        try:
            next(pieces)
        except StopIteration as done:
            self._encoding = None
            self._evict(self._vision.cache_tokens)
            self._encoded[name], self._encoded_width = done.value, done.value.shape[1]
            self._encoded_tokens += len(done.value)

    def _evict(self, most_tokens: int) -> None:
        held = sum(map(len, self._evicted.values()))
        while self._encoded and self._encoded_tokens + held >= most_tokens:
            _, rows = self._encoded.popitem(last=False)
            key, tokens = id(rows), len(rows)
            self._evicted[key] = rows
            del rows
            self._encoded_tokens -= tokens
            held += tokens * (key in self._evicted)

    def _hand_out(self, digest: bytes, image: _Pending) -> None:
        for sequence in image.waiting:
            self.waiting[sequence] -= 1
            inserts = [one for one in sequence.request.inserts if one.digest == digest]
            try:
                _fill(sequence, inserts, image.parts)
            except ValueError as fault:
                self._finished.append((sequence, RequestError(str(fault))))
            else:
                self._finished += [] if self.waiting[sequence] else [(sequence, None)]


def _cut(vision: Vision, image: _Pending) -> list[tuple[bytes, Tile]]:
    leave_the_engines_core()
    return cut(vision.tiler, image.file, image.longest_edge, vision.most_pixels)


def _naming(error: RequestError, digest: bytes, sequence: Sequence) -> RequestError:
    digests = [insert.digest for insert in sequence.request.inserts if not insert.part]
    if len(digests) < 2 or digest not in digests:
        return error
    return RequestError(f"image {digests.index(digest) + 1}: {error}", error.code)


def _fill(sequence: Sequence, inserts: list[Insert], parts: list[Floats]) -> None:
    for insert in inserts:
        if insert.part >= len(parts) or len(parts[insert.part]) != insert.tokens:
            raise ValueError("an insert does not fit its content")
        sequence.inserts[insert.position] = parts[insert.part]
