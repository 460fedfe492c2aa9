import pytest

from jaxinfer.native import library
from jaxinfer.native.threads import thread_count


@pytest.fixture
def loaded():
    """The library. A test may change its instruction set and its threads."""
    if not library.is_available():
        pytest.skip(library.unavailable_reason())
    usual = library.instruction_set().encode(), thread_count()
    yield library.load()
    library.load().jaxinfer_use_instruction_set(usual[0])
    library.load().jaxinfer_set_thread_count(usual[1])
