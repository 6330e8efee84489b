import numpy as np
import pytest

from tests.support.models import all_logprobs, build

TOKENS = np.random.default_rng(0).integers(0, 256, 70).tolist()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dense", {"partial_rotary_factor": 0.5}),
        ("qwen3", {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.3}),
        ("llama", {}),
    ],
)
def test_yarn_agrees_with_transformers(tmp_path, kind, options):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}
    built = build(tmp_path, kind, rope_parameters=rope | options)
    np.testing.assert_allclose(all_logprobs(built.path, TOKENS), built.logprobs(TOKENS), atol=2e-3)
