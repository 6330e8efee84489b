import json

from hybrid.modelfile.header import read_gguf
from hybrid.models.describe import describe, report
from tests.support.models import build, rewrite


def test_a_model_is_described_from_its_header(tmp_path):
    built = build(tmp_path, "moe")
    facts = json.loads(json.dumps(describe(read_gguf(built.path))))
    assert facts["parameters"] == built.model.num_parameters()
    assert sum(each["bytes"] for each in facts["types"].values()) == facts["size_bytes"]
    assert facts["metadata"]["tokenizer.ggml.tokens"] == {"length": 320}
    text = report(facts, tensors=True)
    for part in ("qwen35moe", "3 DeltaNet, 1 attention", "2 of 6 experts", "blk.3.attn_q.weight"):
        assert part in text

    other = rewrite(
        built.path, tmp_path / "other", lambda keys, _: keys.update({"general.architecture": "\x1b[2Jx"})
    )
    facts = describe(read_gguf(other))
    assert not facts["supported"]
    assert "cannot run" in report(facts)
    assert "\x1b" not in report(facts)
