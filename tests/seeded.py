"""Draws the tiny checkpoints' weights, so that the repository holds only their names, shapes and expected results.

A folder's `tensors.json` has, for each name, a `shape` and one of these: a `mean` and a `spread`, for float16 values;
a `dtype` and a range of `integers`; or a `dtype` and the `values` themselves.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save

ARCHITECTURES = Path(__file__).parent / "data" / "architectures"


def draw(name, recipe):
    random = np.random.RandomState(zlib.crc32(name.encode()))  # Unlike a Generator's, its stream never changes.
    if "values" in recipe:
        return np.array(recipe["values"], recipe["dtype"]).reshape(recipe["shape"])
    if "integers" in recipe:
        return random.randint(*recipe["integers"], recipe["shape"], np.int64).astype(recipe["dtype"])
    return np.array(random.normal(recipe["mean"], recipe["spread"], recipe["shape"]), np.float16)


def write_weights(folder):
    recipes, file = json.loads((folder / "tensors.json").read_text()), folder / "model.safetensors"
    content = save({name: draw(name, recipe) for name, recipe in recipes.items()}, {"format": "pt"})
    if not file.exists() or file.read_bytes() != content:  # Another run may have the file open.
        file.write_bytes(content)


def write_all():
    for recipes in ARCHITECTURES.parent.glob("*/*/tensors.json"):
        write_weights(recipes.parent)


if __name__ == "__main__":
    write_all()
