import pytest

from hybrid import hub
from hybrid.errors import UsageError
from hybrid.measure.speed import measure, report, token_cost
from hybrid.models.weights import load_weights
from hybrid.settings import Settings


@pytest.fixture(scope="module")
def demo():
    return load_weights(hub.resolve("demo"))


def test_the_figures_agree_with_each_other_and_the_profile_names_the_operations(demo):
    result = measure(demo, Settings(backend="cpu", threads=1), 40, 4, depth=10, profile=True)
    assert result["time_to_first_token_ms"] == pytest.approx(40_000 / result["prefill_tok_per_sec"])
    assert result["decode_share"] == pytest.approx(
        result["decode_gb_per_sec"] / result["bandwidth_gb_per_sec"]
    )
    assert {"delta", "attend", "matmul F16", "swiglu F16"} <= result["profile"]["decode"].keys()
    assert "of the read bandwidth" in report(result)


def test_a_tokens_bytes_grow_by_its_keys_and_values(demo):
    c = demo.config
    assert (
        token_cost(demo, 100).bytes - token_cost(demo, 0).bytes
        == 400 * c.recurrent.count(False) * c.kv_heads * c.head_size
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [(Settings(backend="numpy"), "--profile"), (Settings(context_length=20), "at most 20")],
)
def test_what_cannot_be_measured_is_refused(demo, settings, cause):
    with pytest.raises(UsageError, match=cause):
        measure(demo, settings, 40, 4, profile=True)


def test_a_head_that_q8_0_cannot_hold_is_refused_without_a_session_too(tiny_model):
    weights = load_weights(tiny_model("qwen3", head_dim=24).path)
    with pytest.raises(UsageError, match="32 divides, not 24"):
        measure(weights, Settings(kv_type="q8_0"), 8, 2)
