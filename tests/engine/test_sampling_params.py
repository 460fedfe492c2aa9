import numpy as np
import pytest

from jaxinfer import RequestError, SamplingParams, StructuredOutputsParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", 129),
        ("n", None),
        ("n", True),
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("min_tokens", 17),
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", "0"),
        ("top_k", -2),
        ("top_p", 1.1),
        ("min_p", 2),
        ("seed", 2**64),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", float("-inf")),
        ("logprobs", 21),
        ("prompt_logprobs", -1),
        ("logit_bias", {"word": 1}),
        ("logit_bias", {1: float("nan")}),
        ("logit_bias", [1]),
        ("stop", [1]),
        ("stop", ["x"] * 65),
        ("stop", "x" * 1025),
        ("stop_token_ids", 5),
        ("stop_token_ids", ["5"]),
        ("structured_outputs", {"regex": "a"}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_setting_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name):
        SamplingParams(**{name: value})


def test_settings_are_taken_as_people_write_them():
    params = SamplingParams(top_k=np.int64(-1), stop="end", logit_bias={"49": 1e9, 3: float("-inf")})
    assert (params.stop, params.logit_bias) == (("end",), {49: 100, 3: -100})


@pytest.mark.parametrize("fields", [{}, {"json_object": False}, {"regex": "a", "choice": ["a"]}])
def test_structured_output_takes_exactly_one_form(fields):
    with pytest.raises(RequestError, match="exactly one"):
        StructuredOutputsParams(**fields)
