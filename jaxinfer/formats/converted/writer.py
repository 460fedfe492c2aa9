"""Writes any checkpoint in the converted format, a few slices at a time."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from operator import call
from pathlib import Path

import numpy as np

from jaxinfer.errors import CheckpointError, NoTokenizerError
from jaxinfer.formats.checkpoint import Checkpoint, StoredTensor
from jaxinfer.formats.converted.destination import check_space, flush, staged
from jaxinfer.formats.converted.manifest import (
    EXPERTS,
    MANIFEST_FILE,
    TENSOR_NAME,
    TOWER,
    VALUES,
    Entry,
    Manifest,
    dump_manifest,
)
from jaxinfer.formats.converted.orbax_files import Leaf, create_leaf, leaves_of, write_tree_metadata
from jaxinfer.quant.encoding import TILE_OUTPUTS, UNTILED_ARRAYS
from jaxinfer.text.files import save_tokenizer

logger = logging.getLogger(__name__)

Progress = Callable[[int], AbstractContextManager[Callable[[int], None]]]
"""Given the total bytes, it gives a function to call with the bytes of each piece that is done."""

SLICE_WEIGHTS = 1 << 24
_MAX_THREADS = 8
_OVERHEAD_BYTES_PER_LEAF = 3 * 4096
"""A folder, a small file, and the rest of the last block."""
_ONE_EXPERT = re.compile(re.escape(EXPERTS) + r"\d+\.")


def write_converted(
    checkpoint: Checkpoint,
    out: Path,
    *,
    force: bool = False,
    inputs: Sequence[Path] = (),
    progress: Progress = lambda total_bytes: nullcontext(lambda more_bytes: None),
) -> int:
    """`inputs` are paths that `out` may not overlap. Returns the bytes of weights written."""
    if checkpoint.missing_weights or not checkpoint.tensors:
        raise CheckpointError(checkpoint.missing_weights or f"{checkpoint.name} has no weights to convert.")
    entries = _entries(checkpoint.tensors)
    leaves = [leaf for name, entry in entries.items() for leaf in leaves_of(name, entry).values()]
    total_bytes = sum(leaf.data_bytes for leaf in leaves)
    disk_bytes = sum(leaf.file_bytes + _OVERHEAD_BYTES_PER_LEAF for leaf in leaves)

    with staged(out, force=force, inputs=inputs) as root:
        check_space(root, disk_bytes, out)
        checkpoint.fetch()
        _write_tokenizer(checkpoint, root)
        check_space(root, disk_bytes, out)  # A download may have used the same disk.
        for leaf in leaves:
            create_leaf(root, leaf)
        with progress(total_bytes) as advance:
            _run(_slice_jobs(checkpoint.tensors, entries, root), advance)
        for path in root.rglob("*"):
            flush(path)
        # Nothing loads without these, so they come last.
        write_tree_metadata(root, leaves)
        manifest = Manifest(checkpoint.quantization, checkpoint.config, checkpoint.generation_config, entries)
        (root / MANIFEST_FILE).write_text(dump_manifest(manifest))
        for path in (*filter(Path.is_file, root.iterdir()), root):
            flush(path)
    return total_bytes


def joined_with_tower(checkpoint: Checkpoint, tower: Checkpoint) -> Checkpoint:
    """One checkpoint to write, from which the reader takes the two apart again."""

    def fetch() -> None:
        checkpoint.fetch()
        tower.fetch()

    tensors = {**checkpoint.tensors, **{f"{TOWER}.{name}": tensor for name, tensor in tower.tensors.items()}}
    return replace(checkpoint, config={**checkpoint.config, TOWER: dict(tower.config)}, tensors=tensors, fetch=fetch)


def _entries(tensors: Mapping[str, StoredTensor]) -> dict[str, Entry]:
    """Experts that are alike share their arrays. Otherwise a model with 18,000 of them would need 180,000 files."""
    families: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not TENSOR_NAME.fullmatch(name) or not tensor.shape or 0 in tensor.shape:
            raise CheckpointError(f"The tensor {name!r:.80} of shape {tensor.shape} cannot be converted.")
        entry = Entry(tensor.shape, tensor.encoding, tensor.stored_inputs)
        families[_ONE_EXPERT.sub(EXPERTS, name, 1)][name] = entry if len(tensor.shape) == 2 else Entry(tensor.shape)

    entries: dict[str, Entry] = {}
    for name, members in families.items():
        stack = replace(next(iter(members.values())), experts=len(members))
        is_stack = name not in members and len({*members.values()}) == 1 and {*stack.tensor_names(name)} == {*members}
        entries |= {name: stack} if is_stack else members
    return entries


def _write_tokenizer(checkpoint: Checkpoint, root: Path) -> None:
    try:
        tokenizer = checkpoint.load_tokenizer()
    except NoTokenizerError as error:
        logger.warning("The converted checkpoint will have no tokenizer. %s", error)
    else:
        save_tokenizer(tokenizer, root)


def _slice_jobs(
    tensors: Mapping[str, StoredTensor], entries: Mapping[str, Entry], root: Path
) -> Iterator[Callable[[], int]]:
    for name, entry in entries.items():
        leaves = leaves_of(name, entry)
        for expert, tensor_name in enumerate(entry.tensor_names(name)):
            offsets = {array: expert * spec.nbytes for array, spec in entry.array_specs().items()}
            tensor = tensors[tensor_name]
            if entry.encoding is None:
                yield partial(_copy_values, tensor, root / leaves[VALUES].file_name, offsets[VALUES])
                continue
            outputs, inputs = entry.shape
            step = max(SLICE_WEIGHTS // inputs // TILE_OUTPUTS, 1) * TILE_OUTPUTS
            for start in range(0, outputs, step):
                yield partial(_copy_rows, tensor, range(start, min(start + step, outputs)), root, leaves, offsets)


def _copy_values(tensor: StoredTensor, path: Path, offset: int) -> int:
    return _write_at(path, offset, tensor.read_values().astype(np.float32))


def _copy_rows(tensor: StoredTensor, rows: range, root: Path, leaves: dict[str, Leaf], offsets: dict[str, int]) -> int:
    arrays = tensor.read_rows(rows.start, rows.stop).arrays
    first_tile = rows.start // TILE_OUTPUTS
    written_bytes = 0
    for name, leaf in leaves.items():
        array, is_tiled = arrays[name], name not in UNTILED_ARRAYS
        if is_tiled and (spare_rows := leaf.shape[-2] - array.shape[1]):  # Experts of mixed widths, made alike.
            array = np.pad(array, ((0, 0), (0, spare_rows), (0, 0)))
        if is_tiled or not first_tile:
            written_bytes += _write_at(root / leaf.file_name, offsets[name] + first_tile * leaf.chunk_bytes, array)
    return written_bytes


def _write_at(path: Path, offset: int, array: np.ndarray) -> int:
    with open(path, "r+b") as file:
        file.seek(offset)
        return file.write(np.ascontiguousarray(array).data)


def _run(jobs: Iterable[Callable[[], int]], advance: Callable[[int], None]) -> None:
    """Each job returns the bytes that it wrote."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        for written_bytes in pool.map(call, jobs):
            advance(written_bytes)
    finally:
        # Ctrl-C should not wait. A job creates no file, so one that is still running cannot undo the clean-up.
        pool.shutdown(wait=False, cancel_futures=True)
