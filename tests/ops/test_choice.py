import pytest

from jaxinfer.errors import UsageError
from jaxinfer.ops.choice import choose_backend


def choose(requested, capability=None, native_available=True):
    platform = "cuda" if capability else "cpu"
    return choose_backend(requested, platform=platform, capability=capability, native_available=native_available)


@pytest.mark.parametrize(
    ("capability", "name"),
    [(None, "native"), ((7, 0), "reference"), ((7, 5), "reference"), ((8, 0), "pallas"), ((12, 0), "pallas")],
)
def test_each_device_gets_its_fastest_back_end(capability, name):
    assert choose("auto", capability).name == name


def test_a_slower_back_end_comes_with_its_reason():
    assert "compute capability 7.5" in str(choose("auto", (7, 5)))
    assert "C++ compiler" in str(choose("auto", native_available=False))


@pytest.mark.parametrize(("name", "capability"), [("pallas", None), ("reference", None), ("reference", (9, 0))])
def test_a_back_end_asked_for_by_name_is_given(name, capability):
    assert choose(name, capability).name == name


@pytest.mark.parametrize(
    ("name", "capability", "cause"),
    [("pallas", (7, 5), "Ampere"), ("native", (8, 6), "--device cpu"), ("native", None, "compiler")],
)
def test_a_back_end_that_cannot_run_is_refused_and_never_replaced(name, capability, cause):
    with pytest.raises(UsageError, match=cause):
        choose(name, capability, native_available=False)
