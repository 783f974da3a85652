"""Ordinary images are read as a viewer shows them, and cut as transformers cuts them."""

import io
import struct
import zlib

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from tiny_vision import REAL_IMAGES, REAL_VISION_MODEL, as_file, noise

from paddock.contract.errors import RequestError
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub.locate import locate
from paddock.models.images.decoding import decode, measure

ORANGE, WHITE = (200, 100, 0), (255, 255, 255)


def flat(mode, colour):
    return Image.new(mode, (24, 16), colour)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return image


ORDINARY = {
    **{
        form: (as_file(flat("RGB", ORANGE), form), ORANGE)
        for form in ("PNG", "JPEG", "WEBP", "GIF", "BMP")
    },
    "progressive": (as_file(flat("RGB", ORANGE), "JPEG", progressive=True), ORANGE),
    "two frames from a camera": (
        as_file(flat("RGB", ORANGE), "MPO", save_all=True, append_images=[flat("RGB", WHITE)]),
        ORANGE,
    ),
    **{
        f"animated {form}": (
            as_file(flat("RGB", ORANGE), form, save_all=True, append_images=[flat("RGB", WHITE)]),
            ORANGE,
        )
        for form in ("GIF", "PNG", "WEBP")
    },
    "grey": (as_file(flat("L", 90), "JPEG"), (90, 90, 90)),
    "one bit": (as_file(flat("1", 1)), WHITE),
    "palette": (as_file(palette()), ORANGE),
    "clear palette": (as_file(palette(), transparency=1), WHITE),
    "clear GIF": (as_file(palette(), "GIF", transparency=1), WHITE),
    "half clear": (as_file(flat("RGBA", (0, 0, 255, 128))), (127, 127, 255)),
    "clear WebP": (as_file(flat("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    "grey with alpha": (as_file(flat("LA", (0, 0))), WHITE),
    "CMYK": (as_file(flat("CMYK", (55, 155, 255, 0)), "JPEG"), ORANGE),
    "16 bits": (as_file(flat("I;16", 90 * 257)), (90, 90, 90)),
    "clear 16 bits": (as_file(flat("I;16", 900), transparency=900), WHITE),
    "broken EXIF": (as_file(flat("RGB", ORANGE), exif=b"Exif\0\0nonsense"), ORANGE),
    "with a trailer": (as_file(flat("RGB", ORANGE), "JPEG") + b"\0more", ORANGE),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_image_has_its_colour(name):
    file, colour = ORDINARY[name]
    image = decode(file)
    assert (image.mode, image.size, measure(file)) == ("RGB", (24, 16), (24, 16))
    assert np.abs(np.asarray(image, int) - colour).max() <= 5


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_it_upright(tmp_path, form, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    (path := tmp_path / "image").write_bytes(as_file(decode(noise(0)), form, exif=exif))
    upright = ImageOps.exif_transpose(Image.open(path))
    assert np.array_equal(decode(path.read_bytes()), upright)
    assert (
        measure(path.read_bytes())
        == upright.size
        == ((60, 90) if 5 <= orientation <= 8 else (90, 60))
    )


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    file = noise(0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def with_last_scan_repeated(file):
    start = file.rindex(b"\xff\xda")
    return file[:start] + file[start:-2] * 300 + file[-2:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "not a sound PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a sound PNG"),
        (as_file(flat("RGB", ORANGE), "TIFF"), "not a sound PNG"),
        (noise(0)[:5000], "cut short"),
        (REAL_IMAGES[0].read_bytes()[:30000], "cut short"),
        (with_last_scan_repeated(ORDINARY["progressive"][0]), "more than 256 scans"),
        (png_that_claims(9000, 9000), "9000 by 9000"),
        (png_that_claims(40000, 1), "40000 by 1"),
        (png_that_claims(10**6, 10**6), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(file, cause):
    with pytest.raises(RequestError, match=cause):
        measure(file)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(st.sampled_from(list(ORDINARY)), st.integers(0, 700), st.binary(max_size=3))
def test_a_damaged_file_is_refused_or_read_at_its_measured_size(name, where, damage):
    file = ORDINARY[name][0]
    where %= len(file)
    file = file[:where] + damage + file[where + 2 :]
    try:
        size = measure(file)
    except RequestError:
        return
    assert decode(file).size == size


def check_against_transformers(tiler, processor, image):
    expected = processor.image_processor([[image]], return_row_col_info=True)
    tiles = np.stack(tiler.cut(image, tiler.edges[-1]))
    ours = tiler.levels[tiles, np.arange(3)].transpose(0, 3, 1, 2)
    assert np.array_equal(ours, expected["pixel_values"][0])
    assert tiler.spell(image.size, tiler.edges[-1])[0] == processor.replace_image_token(expected, 0)


def test_smolvlm_cuts_real_images_as_transformers_does():
    folder = locate(REAL_VISION_MODEL)
    tiler, processor = (
        Checkpoint.open(folder).config.tiler(folder),
        transformers.AutoProcessor.from_pretrained(folder),
    )
    for path in REAL_IMAGES:
        check_against_transformers(tiler, processor, image := decode(path.read_bytes()))
        assert np.array_equal(image, processor.image_processor.convert_to_rgb(Image.open(path)))


def test_any_shape_is_cut_as_transformers_does(tiny_vision_model):
    tiler = Checkpoint.open(tiny_vision_model).config.tiler(tiny_vision_model)
    processor = transformers.AutoProcessor.from_pretrained(tiny_vision_model)
    sides = [1, 2, 41, 42, 43, 84, 126, 127, 500]
    for width in sides:
        for height in sides:
            check_against_transformers(tiler, processor, decode(noise(0, width, height)))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def sideways():
    exif = Image.Exif()
    exif[0x112] = 6
    return exif


XMP = b'<rdf:Description tiff:Orientation="8"/>'


def large(form, mode="L", frames=1, **options):
    """Too large for `measure` to decode."""
    first, *others = (Image.new(mode, (1100, 1000), 50 * n) for n in range(frames))
    more = {"save_all": True, "append_images": others} if others else {}
    return as_file(first, form, **options, **more)


def at_the_end(png, kind, data):
    return png[:-12] + chunk(kind, data) + png[-12:]


@pytest.mark.parametrize(
    ("make", "is_turned"),
    [
        *((lambda form=form: large(form), False) for form in ("PNG", "JPEG", "GIF", "BMP", "WEBP")),
        *((lambda f=f: large(f, exif=sideways()), True) for f in ("PNG", "JPEG", "WEBP")),
        (lambda: large("WEBP", lossless=True), False),
        (lambda: large("WEBP", "RGBA", 2, xmp=XMP, method=0), True),
        (lambda: at_the_end(large("PNG"), b"eXIf", sideways().tobytes()[6:]), True),
        (lambda: at_the_end(large("PNG"), b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP), True),
        (lambda: at_the_end(large("PNG", frames=2), b"eXIf", sideways().tobytes()[6:]), False),
    ],
)
def test_a_large_image_is_measured_by_its_headers_as_it_is_decoded(make, is_turned):
    file = make()
    assert measure(file) == decode(file).size == ((1000, 1100) if is_turned else (1100, 1000))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_the_strips_of_a_clear_image_join_up(mode):
    levels = np.random.default_rng(0).integers(256, size=(150, 20000, 4), dtype=np.uint8)
    image = Image.frombytes(mode, (20000, 150), levels.tobytes())
    if mode == "P":
        image.putpalette(levels.tobytes()[:768])
    clear = {"P": bytes(range(256)), "RGB": image.getpixel((7, 140))}.get(mode)
    file = as_file(image, compress_level=0, **{"transparency": clear} if clear else {})
    whole = Image.open(io.BytesIO(file)).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    assert decode(file).tobytes() == expected.tobytes()


def test_metadata_that_would_take_hundreds_of_megabytes_is_refused():
    # One wide character makes Python keep four bytes for each of the others.
    text = zlib.compress("\N{HORSE}".encode() + b"a" * 1_000_000)
    notes = b"".join(chunk(b"iTXt", b"note %d\0\1\0\0\0" % n + text) for n in range(60))
    for png in noise(0), large("PNG"):
        with pytest.raises(RequestError, match=r"takes more than \d+ MiB to read"):
            measure(png[:33] + notes + png[33:])
    assert measure(noise(0)) == (90, 60)
