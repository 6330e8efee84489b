import math

import numpy as np
import pytest

import hybrid
from hybrid.errors import RequestError, UsageError
from hybrid.request import Request, Sampling
from hybrid.validate import SAMPLING_RANGES, check_request


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"backend": "metal"}, "--backend"),
        ({"threads": 0}, "--threads"),
        ({"threads": 1.5}, "--threads"),
        ({"context_length": 0}, "--context-length"),
        ({"kv_type": "q4_0"}, "--kv-type"),
        ({"cache_ram": "1G"}, "--cache-ram"),
        ({"device": None}, "--device"),
        ({"parallel": None}, "--parallel"),
        ({"draft": ""}, "--draft"),
        ({"draft_max": 32}, "limit of 31"),
        ({"draft_backend": "cpu"}, "--draft-backend is for a draft model"),
        ({"draft": "demo", "draft_backend": "cpu", "draft_device": 1}, "--draft-device"),
        ({"draft": "demo", "draft_backend": "cuda", "gpu": False}, "--no-gpu contradicts"),
        ({"gpu": True, "backend": "numpy"}, "--gpu contradicts"),
        ({"thread": 2}, "no setting thread"),
    ],
)
def test_a_bad_setting_is_refused_before_the_model_is_looked_for(settings, named):
    with pytest.raises(UsageError, match=named):
        hybrid.load("/no/such/model.gguf", **settings)


def refusal(**fields):
    with pytest.raises(RequestError) as caught:
        check_request(Request(prompt="a", **fields), vocab=100)
    assert caught.value.param in str(caught.value)
    return caught.value


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 10**400, "1", True, [1]])
def test_no_sampling_field_takes_what_is_not_a_number_in_range(value):
    for name in SAMPLING_RANGES.keys() - ({"top_k"} if value == 10**400 else set()):
        assert refusal(sampling=Sampling(**{name: value})).param == name
    assert refusal(sampling=Sampling(logit_bias={1: value})).param == "logit_bias"


@pytest.mark.parametrize("token", [-1, 100, "5", 1.0])
def test_a_bias_outside_the_vocabulary_is_refused(token):
    assert "0 to 99" in str(refusal(sampling=Sampling(logit_bias={token: 1})))


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"n": 129}, "limit of 128"),
        ({"n": 0}, "from 1"),
        ({"max_tokens": -1}, "at least 0"),
        ({"logprobs": 101}, "limit of 100"),
        ({"stop": ["a"] * 65}, "limit is 64"),
        ({"stop": ["a" * 1025]}, "limit is 1024"),
        ({"stop": [""]}, "not empty"),
        ({"stop": "abc"}, "list"),
        ({"tools": 3}, "list"),
        ({"constraint": {"type": "object"}}, "Constraint"),
        ({"constraint": hybrid.Constraint("xml", "")}, "json, regex"),
        ({"thinking_budget": 5}, "needs messages"),
        ({"thinking": "off"}, "true or false"),
        ({"tool_choice": "any"}, "auto, none or required"),
    ],
)
def test_a_refusal_names_the_limit(fields, said):
    assert said in str(refusal(**fields))


def test_the_limits_themselves_and_numpy_numbers_pass():
    sampling = Sampling(temperature=np.float32(0), top_p=1, seed=2**64 - 1, logit_bias={np.int64(99): -100})
    request = Request(prompt="a", n=128, stop=["a" * 1024] * 64, max_tokens=0, sampling=sampling)
    assert check_request(request, vocab=100) is None
