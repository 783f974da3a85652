"""Reads a request's pictures just far enough to know that they are sound, and their cost."""

import asyncio
import contextvars
import functools
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from paddock.budget import holding, keep
from paddock.checkpoint import sizes, vision
from paddock.controller.deployment import Deployment
from paddock.controller.generation.fetching import Fetcher
from paddock.controller.generation.request import MAX_REQUEST_BYTES
from paddock.errors import RequestError
from paddock.inserts import picture_content
from paddock.pictures.decoding import MAX_PIXELS, bytes_to_measure, measure
from paddock.pictures.families import find_tiler
from paddock.pictures.picture import MAX_PICTURES, Picture
from paddock.proto import worker_pb2 as pb

_MAX_REQUEST_PIXELS = 4 * MAX_PIXELS
# Each may hold a whole decoded picture.
_THREADS = 2
# A conversation sends its pictures again with every turn.
_SIZES_REMEMBERED = 4096


class ReadPicture(NamedTuple):
    content: pb.Content
    spelling: str
    tiles: int
    pixels: int


ReadPictures = Mapping[Picture, ReadPicture]


class PictureReader:
    def __init__(self, deployment: Deployment) -> None:
        config, settings = deployment.checkpoint.config, deployment.settings
        self._tiler = find_tiler(deployment.checkpoint)
        self.placeholder = self._tiler.placeholder if self._tiler else None
        self._tile_tokens = config.vision.tile_tokens if config.vision else 0
        # How many of a prompt's tokens take as long as the encoder does for one tile.
        products = vision.products_per_token(config.vision) if config.vision else 0
        self.tile_cost = self._tile_tokens * products // sizes.layer_parameters(config)
        self._most_edge = settings.max_image_edge
        self._most_megapixels = settings.max_image_megapixels
        self._fetcher = Fetcher(settings.allowed_media_domains)
        self._threads = ThreadPoolExecutor(_THREADS, "pictures")
        self._sizes = OrderedDict[bytes, tuple[int, int]]()

    async def read(self, pictures: Sequence[Picture], tenant: bytes) -> ReadPictures:
        self._check(pictures)
        read: dict[Picture, ReadPicture] = {}
        room, loop = MAX_REQUEST_BYTES, asyncio.get_running_loop()
        for picture in pictures:
            with _naming(picture, pictures):
                file = None
                if picture.remote_url is not None:
                    file = await self._fetcher.fetch(picture.remote_url, room)
                    room -= len(file)
                work = functools.partial(self._read, picture, file, tenant)
                in_context = functools.partial(contextvars.copy_context().run, work)
                read[picture] = await loop.run_in_executor(self._threads, in_context)
            _check_pixels(read)
        return read

    def read_now(self, pictures: Sequence[Picture]) -> ReadPictures:
        """On the caller's thread, and without fetching."""
        self._check(pictures)
        read = {}
        for picture in pictures:
            with _naming(picture, pictures):
                if picture.remote_url is not None:
                    raise RequestError("only a server fetches URLs; give the file itself")
                read[picture] = self._read(picture, None, b"")
            _check_pixels(read)
        return read

    def _check(self, pictures: Sequence[Picture]) -> None:
        if pictures and self._tiler is None:
            raise RequestError("pictures are not supported by this model", field="messages")
        if len(pictures) > MAX_PICTURES:
            raise RequestError(f"a request takes at most {MAX_PICTURES} pictures", field="messages")

    def _read(self, picture: Picture, fetched: bytes | None, tenant: bytes) -> ReadPicture:
        assert self._tiler is not None
        with holding(_bytes_to_read(picture)):
            file, edges = picture.own_file() if fetched is None else fetched, self._tiler.edges
        edge = max(edges[0], min(edges[-1], self._most_edge or edges[-1]))
        # Its content, and the copies on their way to a worker.
        keep(2 * len(file))
        content = picture_content(file, edge := edges[0] if picture.detail == "low" else edge)
        # A quick answer must not tell one key what another has sent.
        if (size := self._sizes.pop(tenant + content.digest, None)) is None:
            with holding(bytes_to_measure(file)):
                size = measure(file)
        self._sizes[tenant + content.digest] = size
        if len(self._sizes) > _SIZES_REMEMBERED:
            self._sizes.popitem(last=False)
        if size[0] * size[1] > self._most_megapixels * 10**6:
            raise RequestError(
                f"the picture is too large, {size[0]} by {size[1]} pixels; "
                f"this server's --max-image-megapixels is {self._most_megapixels}"
            )
        spelling = self._tiler.spell(size, edge)
        tiles = spelling.count(self._tiler.placeholder) // self._tile_tokens
        return ReadPicture(content, spelling, tiles, size[0] * size[1])


def _bytes_to_read(picture: Picture) -> int:
    source = picture.source
    is_text = isinstance(source, str) and not picture.remote_url
    return 3 * sys.getsizeof(source) + 100 * str(source).count("%") if is_text else 0


def _check_pixels(read: ReadPictures) -> None:
    if sum(one.pixels for one in read.values()) > _MAX_REQUEST_PIXELS:
        raise RequestError(
            f"a request's pictures may have {_MAX_REQUEST_PIXELS // 10**6} megapixels in all",
            field="messages",
        )


@contextmanager
def _naming(picture: Picture, pictures: Sequence[Picture]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        which = f"picture {pictures.index(picture) + 1}: " if len(pictures) > 1 else ""
        raise RequestError(f"{which}{error}", error.code, "messages", error.retry_after) from None
