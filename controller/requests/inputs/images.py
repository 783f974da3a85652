"""Reads a request's images just far enough to know that they are sound, and their cost."""

import asyncio
import contextvars
import functools
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from paddock.contract.errors import RequestError
from paddock.contract.requests import Content
from paddock.controller.requests.inputs.fetching import Fetcher
from paddock.controller.requests.inputs.inserts import image_content
from paddock.controller.requests.request import MAX_REQUEST_BYTES
from paddock.controller.settings import RequestSettings
from paddock.limits.budget import holding, keep
from paddock.models.checkpoint import Checkpoint
from paddock.models.graph.measure import encoder_products, products
from paddock.models.images.decoding import MAX_PIXELS, bytes_to_measure, measure
from paddock.models.images.image import MAX_IMAGES, ImageInput

_MAX_REQUEST_PIXELS = 4 * MAX_PIXELS
# Each may hold a whole decoded image.
_THREADS = 2
# A conversation sends its images again with every turn.
_SIZES_REMEMBERED = 4096


class ReadImage(NamedTuple):
    content: Content
    spelling: str
    tiles: list[tuple[int, int]]  # the columns and rows of each one's tokens
    pixels: int
    cost: int  # how many of a prompt's tokens take as long as the encoder does for it


ReadImages = Mapping[ImageInput, ReadImage]


class ImageReader:
    def __init__(self, model: Checkpoint, most_megapixels: int, settings: RequestSettings) -> None:
        self._tiler = model.config.tiler(model.folder)
        self.placeholder = self._tiler.placeholder if self._tiler else None
        self.mark = self._tiler.mark if self._tiler else None
        self._encoder = model.graph.encoder
        self._token_products = products(model.graph.body, model.graph.features)
        self._most_edge, self._most_megapixels = settings.max_image_edge, most_megapixels
        self._fetcher = Fetcher(settings.allowed_media_domains)
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._sizes = OrderedDict[bytes, tuple[int, int]]()

    async def read(self, images: Sequence[ImageInput], tenant: bytes) -> ReadImages:
        self._check(images)
        read: dict[ImageInput, ReadImage] = {}
        room, loop = MAX_REQUEST_BYTES, asyncio.get_running_loop()
        for image in images:
            with _naming(image, images):
                file = None
                if image.remote_url is not None:
                    file = await self._fetcher.fetch(image.remote_url, room)
                    room -= len(file)
                work = functools.partial(self._read, image, file, tenant)
                in_context = functools.partial(contextvars.copy_context().run, work)
                read[image] = await loop.run_in_executor(self._threads, in_context)
            _check_pixels(read)
        return read

    def _check(self, images: Sequence[ImageInput]) -> None:
        if images and self._tiler is None:
            raise RequestError("images are not supported by this model", field="messages")
        if len(images) > MAX_IMAGES:
            raise RequestError(f"a request takes at most {MAX_IMAGES} images", field="messages")

    def _read(self, image: ImageInput, fetched: bytes | None, tenant: bytes) -> ReadImage:
        assert self._tiler and self._encoder
        with holding(_bytes_to_read(image)):
            file, edges = image.own_file() if fetched is None else fetched, self._tiler.edges
        edge = max(edges[0], min(edges[-1], self._most_edge or edges[-1]))
        # Its content, and the copies on their way to a worker.
        keep(2 * len(file))
        content = image_content(file, edge := edges[0] if image.detail == "low" else edge)
        # A quick answer must not tell one key what another has sent.
        if (size := self._sizes.pop(tenant + content.digest, None)) is None:
            with holding(bytes_to_measure(file)):
                size = measure(file)
        self._sizes[tenant + content.digest] = size
        if len(self._sizes) > _SIZES_REMEMBERED:
            self._sizes.popitem(last=False)
        if size[0] * size[1] > self._most_megapixels * 10**6:
            raise RequestError(
                f"the image is too large, {size[0]} by {size[1]} pixels; "
                f"this server's --max-image-megapixels is {self._most_megapixels}"
            )
        spelling, tiles = self._tiler.spell(size, edge)
        cost = sum(encoder_products(self._encoder, columns * rows) for columns, rows in tiles)
        return ReadImage(content, spelling, tiles, size[0] * size[1], cost // self._token_products)


def _bytes_to_read(image: ImageInput) -> int:
    source = image.source
    is_text = isinstance(source, str) and not image.remote_url
    return 3 * sys.getsizeof(source) + 100 * str(source).count("%") if is_text else 0


def _check_pixels(read: ReadImages) -> None:
    if sum(one.pixels for one in read.values()) > _MAX_REQUEST_PIXELS:
        raise RequestError(
            f"a request's images may have {_MAX_REQUEST_PIXELS // 10**6} megapixels in all",
            field="messages",
        )


@contextmanager
def _naming(image: ImageInput, images: Sequence[ImageInput]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        which = f"image {images.index(image) + 1}: " if len(images) > 1 else ""
        raise RequestError(f"{which}{error}", error.code, "messages", error.retry_after) from None
