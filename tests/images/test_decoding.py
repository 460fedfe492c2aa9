import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from jaxinfer import RequestError
from jaxinfer.images import limits
from jaxinfer.images.decoding import SentImage, decode
from tests.pictures import data_url, noise, on_its_side, saved


def pixels(source):
    return np.asarray(decode(SentImage(source, "messages[0].content[1]"))).astype(int)


def png_header(width, height):
    """It promises a size, and holds no pixels."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    )


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_rotated_photo_is_turned_upright(kind):
    upright = noise(60, 36)
    turned = pixels(on_its_side(upright, kind, quality=100, lossless=True, subsampling=0))
    assert np.abs(turned - np.asarray(upright)).max() <= (8 if kind == "JPEG" else 0)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_as_pillow_does(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = saved(noise(18, 12), exif=exif)
    assert (pixels(file) == np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))).all()


def test_a_tag_of_the_wrong_type_does_no_harm():
    entries = struct.pack(">HHHIHxxHHI4sI", 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"72", 0)
    assert pixels(saved(noise(18, 12), "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08" + entries)).shape == (18, 12, 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_becomes_white(mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 255))
    assert pixels(saved(image.convert(mode))).tolist() == [[[255, 255, 255], [0, 0, 0]]]


def test_greyscale_of_any_depth_keeps_its_shades():
    shades = np.array([[0, 100, 255]], np.uint8)
    for image in (Image.fromarray(shades), Image.fromarray(shades.astype(np.uint16) * 257)):
        assert pixels(saved(image)).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


def test_a_file_reads_alike_in_every_form_that_clients_send():
    image = noise(40, 30)
    header, data = data_url(image).split(",")
    wrapped = "\r\n".join(data[start : start + 76] for start in range(0, len(data), 76))
    for source in (image, saved(image, "BMP"), f"{header.upper()},{wrapped}", f"data:image/jpeg;base64,{data}"):
        assert (pixels(source) == np.asarray(image)).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "is not an image"),
        (saved(noise(8, 8), "TIFF"), "is not an image in PNG"),
        (saved(noise(99, 99))[:-400], "damaged"),
        (saved(noise(99, 99), "JPEG")[:-900], "damaged"),
        ("data:image/png;base64,AAAAA", "base64"),
        ("data:image/png;base64,é", "base64"),
        ("picture.png", "No file is ever read"),
        ("file:///picture.png", "No file is ever read"),
    ],
    ids=range(8),
)
def test_what_is_no_whole_image_is_refused_by_its_place(source, cause):
    with pytest.raises(RequestError, match=rf"messages\[0\].content\[1\].*{cause}"):
        pixels(source)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8001, 8000), (10_000, 10_000), (30_000, 30_000), (40_000, 1)])
def test_too_many_pixels_are_refused_from_the_header(size, monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(RequestError, match="the limit is 64,000,000"):
        pixels(png_header(*size))


def test_too_many_bytes_are_refused():
    with pytest.raises(RequestError, match="over 20 MiB"):
        pixels(saved(noise(8, 8)).ljust(limits.MAX_IMAGE_BYTES + 1))
