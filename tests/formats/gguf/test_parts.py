import shutil
from pathlib import Path

import pytest

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.files import ModelFile
from jaxinfer.formats.gguf.parts import choose_model
from tests.formats.gguf.fixtures import open_path, quantized_fixture, tokenizer_at

REPOSITORY = [
    "Model-Q4_K_M.gguf",
    "Model-Q4_K_S.gguf",
    "Model-Q4_0.gguf",
    "Model-Q4_0_4_4.gguf",
    "Model-Q6_K_L.gguf",
    "Model-IQ4_XS-imatrix.gguf",
    "Model-UD-Q2_K_XL.gguf",
    "model.q5_k_m.GGUF",
    "Model-f16.gguf",
    "Model-BF16.gguf",
    "Q6_K/Model-Q6_K-00002-of-00002.gguf",
    "Q6_K/Model-Q6_K-00001-of-00002.gguf",
    "mmproj-Model-f16.gguf",
    "Model.imatrix.gguf",
]


def choose(names, tag=None):
    files = [ModelFile(name, 2**30, Path(name)) for name in names]
    return [file.name for file in choose_model(files, name="org/name", chosen=None, tag=tag)]


@pytest.fixture
def parts(tmp_path):
    shutil.copytree(quantized_fixture("gguf-mixtral-iq3_xs-split5"), tmp_path / "model")
    return sorted(tmp_path.glob("model/*.gguf"))


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", ["Model-Q4_K_M.gguf"]),
        ("q4_k_m", ["Model-Q4_K_M.gguf"]),
        ("Q5_K_M", ["model.q5_k_m.GGUF"]),
        ("Q4_0", ["Model-Q4_0.gguf"]),
        ("F16", ["Model-f16.gguf"]),
        ("IQ4_XS", ["Model-IQ4_XS-imatrix.gguf"]),
        ("Q2_K_XL", ["Model-UD-Q2_K_XL.gguf"]),
        ("ud-q2_k_xl", ["Model-UD-Q2_K_XL.gguf"]),
        ("Model-Q4_K_S.gguf", ["Model-Q4_K_S.gguf"]),
        ("Q6_K", ["Q6_K/Model-Q6_K-00001-of-00002.gguf", "Q6_K/Model-Q6_K-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_chooses_one_model(tag, expected):
    assert choose(REPOSITORY, tag) == expected


@pytest.mark.parametrize(("tag", "message"), [(None, "11 different GGUF models"), ("Q4_K", "no GGUF tagged Q4_K")])
def test_an_unclear_choice_lists_the_models(tag, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        choose(REPOSITORY, tag)
    assert "\n  Model-Q4_K_S.gguf (1.0 GiB)" in str(caught.value)
    assert "00001-of-00002.gguf (2.0 GiB in 2 parts)" in str(caught.value)
    assert "mmproj" not in str(caught.value)


def test_an_image_encoder_or_importance_matrix_is_not_a_model():
    assert choose(["mmproj-F16.gguf", "imatrix.gguf", "model.gguf"]) == ["model.gguf"]
    with pytest.raises(CheckpointError, match="no GGUF of a language model"):
        choose(["mmproj-F16.gguf"])


def test_any_part_or_their_folder_opens_the_whole_model(parts):
    opened = [open_path(path) for path in (parts[0].parent, *parts)]

    assert len({checkpoint.fingerprint for checkpoint in opened}) == 1
    assert {tensor.file for tensor in opened[-1].tensors.values()} == {path.name for path in parts}
    assert tokenizer_at(parts[3]).vocab_size == 512


@pytest.mark.parametrize("missing", [0, 3])
def test_a_missing_part_is_named(parts, missing):
    parts[missing].unlink()
    with pytest.raises(CheckpointError, match=f"lacks 1: {parts[missing].name}"):
        open_path(parts[1])


def test_a_part_that_is_cut_short_is_named_with_the_bytes_missing(parts):
    parts[2].write_bytes(parts[2].read_bytes()[:-1000])
    assert f"{parts[2].name} is cut short: 1,000 of" in open_path(parts[0]).missing_weights


def test_a_renamed_part_says_which_it_is(parts):
    with pytest.raises(CheckpointError, match=r"model\.gguf is part 2 of 5"):
        open_path(parts[1].rename(parts[1].with_name("model.gguf")))
