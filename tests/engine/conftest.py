import pytest

from jaxinfer import LLM
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from tests.tiny import write_tiny_model


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def load():
    """Loads in float32, compiling only the programs that get used."""

    def load(model, kind=LLM, **keywords):
        shared = {"dtype": "float32", "enforce_eager": True, "max_num_seqs": 16, "max_num_batched_tokens": 32}
        options = EngineOptions.parse(**shared | keywords)
        return kind.from_plan(*prepare(model, options), options, warm_up=False)

    return load


@pytest.fixture(scope="module")
def llm(load, tiny_model):
    with load(tiny_model) as llm:
        yield llm
