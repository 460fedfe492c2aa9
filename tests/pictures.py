"""Pictures that tests draw, and the conversations about them that transformers has scored."""

import base64
import io
import json
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw

VISION = Path(__file__).parent / "data" / "vision"


def noise(width, height, seed=0, mode="RGB"):
    """Coarse enough that resizing leaves some of it."""
    cells = np.random.RandomState(seed).randint(0, 256, (height // 6 + 1, width // 6 + 1, 4), np.uint8)
    return Image.fromarray(cells.repeat(6, 0).repeat(6, 1)[:height, :width]).convert(mode)


def shapes():
    """A red disc to the left of a blue square."""
    image = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(image).ellipse((100, 20, 220, 140), "red")
    ImageDraw.Draw(image).rectangle((420, 20, 540, 140), "blue")
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def on_its_side(image, kind="PNG", **options):
    """As a phone saves a photo: turned, with a tag that says how to turn it back."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(image.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def part(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def text(words):
    return {"type": "text", "text": words}


def conversations():
    wide, tall = noise(90, 50), noise(41, 77, seed=1)
    return {
        "one": [{"role": "user", "content": [part(wide), text("What is it? ")]}],
        "two": [
            {"role": "user", "content": [text("Look at this:"), part(tall)]},
            {"role": "assistant", "content": [text("I see.")]},
            {"role": "user", "content": [text("And"), part(wide), text("then?")]},
        ],
        "odd": [
            {
                "role": "user",
                "content": [part(noise(30, 30, 2, "L")), part(noise(70, 9, 3, "RGBA")), part(on_its_side(wide))],
            }
        ],
    }


def expected(family):
    return json.loads((VISION / family / "expected.json").read_text())
