import contextlib
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.converted import open_converted, write_converted, writer
from jaxinfer.formats.files import ModelFile
from jaxinfer.quant.pack import pack_dense
from jaxinfer.quant.slicing import slice_outputs
from tests.formats.converted.in_memory import assert_same_arrays, checkpoint_of, stored_matrix, stored_values
from tests.formats.gguf.fixtures import ARCHITECTURES, assert_same_weights, open_path
from tests.random_tensors import ENCODINGS, random_tensor

MATRICES = {name: random_tensor(encoding, 150, 288)[0] for name, encoding in ENCODINGS.items()}
EXPERTS = [random_tensor(ENCODINGS["exl2"], 70, 64, seed)[0] for seed in range(3)]
NORM = np.linspace(0, 1, 40, dtype=np.float32)


def convert(tensors, folder):
    write_converted(checkpoint_of(tensors), folder / "out")
    return open_converted(folder / "out")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    tensors = {name: stored_matrix(tensor) for name, tensor in MATRICES.items()} | {"norm": stored_values(NORM)}
    tensors |= {f"mlp.experts.{index}.up": stored_matrix(tensor) for index, tensor in enumerate(EXPERTS)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SLICE_WEIGHTS", 1)
        return convert(tensors, tmp_path_factory.mktemp("converted"))


@pytest.mark.parametrize("name", ENCODINGS)
def test_any_rows_of_any_encoding_come_back_bit_for_bit(converted, name):
    for rows in [(0, 150), (64, 128), (128, 150), (30, 100), (0, 1)]:
        assert_same_arrays(converted.tensors[name].read_rows(*rows), slice_outputs(MATRICES[name], *rows))


def test_experts_and_norms_come_back(converted):
    for index, expert in enumerate(EXPERTS):
        assert_same_arrays(
            converted.tensors[f"mlp.experts.{index}.up"].read_rows(64, 70), slice_outputs(expert, 64, 70)
        )
    np.testing.assert_array_equal(converted.tensors["norm"].read_values(), NORM)


def test_only_the_rows_asked_for_are_read(converted, monkeypatch):
    read_into, counts = ModelFile.read_into, []
    monkeypatch.setattr(ModelFile, "read_into", lambda *args: (counts.append(args[2].nbytes), read_into(*args)))
    converted.tensors["q4_k"].read_rows(64, 128)
    assert sum(counts) == ENCODINGS["q4_k"].nbytes(64, 288)


@pytest.mark.smoke
def test_orbax_restores_it(converted):
    import orbax.checkpoint as ocp

    tree = ocp.PyTreeCheckpointer().restore(converted.name)

    assert tree.keys() == {*MATRICES, "norm", "mlp.experts.up"}
    for name, tensor in MATRICES.items():
        assert_same_arrays(replace(tensor, arrays=tree[name]), tensor)
    for index, expert in enumerate(EXPERTS):
        arrays = {name: stack[index] for name, stack in tree["mlp.experts.up"].items()}
        assert_same_arrays(replace(expert, arrays=arrays), expert)
    np.testing.assert_array_equal(tree["norm"]["values"], NORM)


def test_orbax_restores_it_sharded(tmp_path):
    import jax
    import orbax.checkpoint as ocp

    tensor = MATRICES["int4"]
    convert({"weight": stored_matrix(tensor)}, tmp_path)
    by_tile = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:3], "tiles"), jax.P("tiles"))
    target = {name: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=by_tile) for name, a in tensor.arrays.items()}

    arrays = ocp.StandardCheckpointer().restore(tmp_path / "out", {"weight": target})["weight"]

    assert arrays["codes"].sharding == by_tile
    assert_same_arrays(replace(tensor, arrays=jax.device_get(arrays)), tensor)


@pytest.mark.slow
def test_opening_one_does_not_import_orbax(converted):
    script = (
        "import sys; from jaxinfer.formats.converted import open_converted;"
        "open_converted(sys.argv[1]).tensors['int4'].read_rows(0, 64);"
        "assert not {'orbax.checkpoint', 'tensorstore'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script, converted.name], check=True)


@pytest.mark.parametrize("name", ["command-r-plus", "gemma3", "llama-fused-biases"])
def test_a_gguf_keeps_its_config_weights_and_tokenizer(tmp_path, name):
    source = open_path(ARCHITECTURES / f"{name}.gguf")
    write_converted(source, tmp_path / "out")
    copy = open_converted(tmp_path / "out")

    assert (copy.config, copy.generation_config) == (source.config, source.generation_config)
    assert_same_weights(copy, source)
    before, after = source.load_tokenizer(), copy.load_tokenizer()
    assert after.encode(" the  énd\n12") == before.encode(" the  énd\n12")
    assert (after.eos_token_ids, after.vocab_size) == (before.eos_token_ids, before.vocab_size)


def test_a_permuted_matrix_keeps_its_spare_inputs(tmp_path):
    tensor = MATRICES["gptq4"]
    order = np.maximum(np.random.default_rng(0).permutation(288).astype(np.int32) - 32, -1)
    tensor = replace(
        tensor, arrays=tensor.arrays | {"permutation": order}, encoding=replace(tensor.encoding, permuted=True)
    )

    stored = convert({"w": replace(stored_matrix(tensor), shape=(150, 256), stored_inputs=288)}, tmp_path).tensors["w"]

    assert (stored.shape, stored.stored_inputs) == ((150, 256), 288)
    assert_same_arrays(stored.read_rows(70, 150), slice_outputs(tensor, 70, 150))


def test_experts_that_differ_stay_apart(tmp_path):
    kinds = {"a.experts.0.up": "int4", "a.experts.1.up": "int8", "b.experts.1.up": "nf4"}
    copy = convert({name: stored_matrix(MATRICES[kind]) for name, kind in kinds.items()}, tmp_path)
    for name, kind in kinds.items():
        assert_same_arrays(copy.tensors[name].read_rows(0, 150), MATRICES[kind])


def test_a_mixed_tensor_is_padded_to_the_rows_that_it_is_described_with(tmp_path):
    tensor = MATRICES["exl2"]
    longer = replace(tensor.encoding, mixed_rows=tensor.encoding.mixed_rows + 5)
    copy = convert({"w": replace(stored_matrix(tensor), encoding=longer)}, tmp_path)
    np.testing.assert_array_equal(copy.tensors["w"].read_rows(0, 150).arrays["codes"][:, :-5], tensor.arrays["codes"])


@pytest.mark.slow
def test_eighteen_thousand_experts_take_a_few_hundred_files(tmp_path):
    expert = stored_matrix(random_tensor(ENCODINGS["int4"], 64, 32)[0])
    names = [f"layers.{n}.experts.{e}.{kind}" for n in range(48) for e in range(128) for kind in ("gate", "up", "down")]

    copy = convert(dict.fromkeys(names, expert), tmp_path)

    assert copy.tensors.keys() == set(names)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) < 600


def test_only_a_few_slices_are_held_and_progress_reaches_the_total(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SLICE_WEIGHTS", 64 * 1024)
    large = replace(
        stored_matrix(MATRICES["float32"]),
        shape=(8192, 1024),
        read_rows=lambda start, stop: pack_dense(np.ones((stop - start, 1024), np.float32)),
    )
    totals, pieces = [], []

    def progress(total_bytes):
        totals.append(total_bytes)
        return contextlib.nullcontext(pieces.append)

    tracemalloc.start()
    write_converted(checkpoint_of({"w": large}), tmp_path / "out", progress=progress)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak_bytes < 2**25 // 4
    assert len(pieces) == 128 and totals == [sum(pieces)] == [2**25]


def test_a_name_that_is_a_path_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="cannot be converted"):
        convert({"../outside": stored_values(NORM)}, tmp_path)
    assert not list(tmp_path.iterdir())
