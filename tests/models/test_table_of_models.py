"""The table in docs/models.md says what the registry holds."""

import re
from pathlib import Path

from jaxinfer.models.architectures import ARCHITECTURES
from jaxinfer.models.checkpoints import gguf_dialects

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
TABLE = PAGE[PAGE.index("| Models | `model_type` | GGUF | MTP head |") :].partition("\n\n")[0]
ROWS = [
    (re.findall("`(.+?)`", model_types), re.findall("`(.+?)`", gguf_names), mtp.strip())
    for _, _, model_types, gguf_names, mtp, *_ in (line.split("|") for line in TABLE.splitlines()[2:])
]


def test_it_lists_each_model_type_once_and_every_gguf_architecture():
    assert sorted(name for model_types, _, _ in ROWS for name in model_types) == sorted(ARCHITECTURES)
    assert {name for _, gguf_names, _ in ROWS for name in gguf_names} == set(gguf_dialects())


def test_each_row_has_its_architectures_formats_and_head():
    for model_types, gguf_names, mtp in ROWS:
        architectures = [ARCHITECTURES[name] for name in model_types]
        own_names = {name for each in architectures if each.gguf for name in (each.gguf.name, *each.gguf.other_names)}
        # llama.cpp's converter writes these as Llama.
        is_llama = model_types[0] in ("mistral", "mixtral", "idefics3")
        assert set(gguf_names) == (own_names or ({"llama"} if is_llama else set()))
        assert {"Yes" if each.mtp else "" for each in architectures} == {mtp}
