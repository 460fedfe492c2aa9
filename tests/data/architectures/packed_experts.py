"""A copy of an Inkling fixture with random experts in the published types: NVFP4, and MXFP8 in its last layer."""

import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file


def write_packed(source, folder):
    tensors, random = load_file(source / "model.safetensors"), np.random.RandomState(0)
    stacks = sorted(name for name in tensors if name.endswith((".w13_weight", ".w2_weight")))
    for name in stacks:
        experts, rows, inputs = shape = tensors[name].shape
        if name in stacks[-2:]:
            tensors[name] = random.normal(0, 30, shape).astype(ml_dtypes.float8_e4m3fn)
            tensors[f"{name}_scale"] = random.randint(118, 121, (experts, rows, inputs // 32)).astype(np.uint8)
            continue
        tensors[name] = random.randint(0, 256, (experts, rows, inputs // 2)).astype(np.uint8)
        tensors[f"{name}_scale"] = random.uniform(20, 440, (experts, rows, inputs // 16)).astype(
            ml_dtypes.float8_e4m3fn
        )
        tensors[f"{name}_amax"] = random.uniform(0.3, 0.7, experts).astype(np.float32)
        tensors[f"{name}_outer_scale_denominator"] = np.array([6 * 448], np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    shutil.copy(source / "config.json", folder)
    return folder
